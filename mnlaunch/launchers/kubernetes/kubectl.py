"""The user's own kubectl, held to the context that was current when mnlaunch started."""

import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from pydantic import ValidationError

from mnlaunch.findings import Failure, Finding
from mnlaunch.job.secrets import redact
from mnlaunch.launchers.kubernetes.objects import ApiModel

P = TypeVar("P", bound=ApiModel)

ANSWER_SECONDS = 120


class KubectlError(Exception):
    """kubectl failed. The text is what it said."""


@dataclass(frozen=True)
class Kubectl:
    """Runs kubectl in one context and namespace. None leaves the choice to kubectl."""

    environ: Mapping[str, str]
    context: str | None
    namespace: str | None

    @classmethod
    def find(cls, environ: Mapping[str, str], context: str | None, namespace: str | None) -> "Kubectl":
        """A Kubectl for `context`, or else for the current one.

        Raises Failure where kubectl has no cluster, and would try localhost.
        """
        if not shutil.which("kubectl", path=environ.get("PATH")):
            fix = "install it, or take `mnlaunch generate`'s kubernetes.yaml to a machine that has it."
            raise Failure(Finding("submit-failed", "kubectl is not installed here.", fix))
        kubectl = cls(environ, context, namespace)
        if context:
            return kubectl
        try:
            return replace(kubectl, context=kubectl.run("config", "current-context").strip())
        except KubectlError as problem:
            if environ.get("KUBERNETES_SERVICE_HOST"):  # in a pod, it uses the service account
                return kubectl
            fix = "choose one with `kubectl config use-context`, or set kubernetes.context."
            raise Failure(Finding("submit-failed", f"kubectl has no context:\n{problem}", fix)) from None

    def command(self, *arguments: str) -> list[str]:
        """The whole command line for these arguments."""
        command = ["kubectl"]
        if self.context:
            command.append(f"--context={self.context}")
        if self.namespace:
            command.append(f"--namespace={self.namespace}")
        return [*command, *arguments]

    def run(self, *arguments: str, text: str = "") -> str:
        """Runs kubectl with `text` as its input, and returns its output. Raises KubectlError."""
        command = self.command(*arguments)
        try:
            done = subprocess.run(
                command, input=text.encode(), env=self.environ, capture_output=True, timeout=ANSWER_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise KubectlError(f"kubectl did not answer in {ANSWER_SECONDS} s") from None
        except OSError as problem:
            raise KubectlError(f"cannot run kubectl: {problem.strerror}") from None
        if done.returncode:
            raise KubectlError(redact(done.stderr.decode(errors="replace").strip())[-2000:])
        return done.stdout.decode(errors="replace")

    def user(self) -> str:
        """Who the cluster takes us for. Empty if it does not say."""
        try:
            return self.run("auth", "whoami", "--output=jsonpath={.status.userInfo.username}").strip()
        except KubectlError:
            return ""

    def get(self, kind: type[P], *arguments: str, text: str = "") -> P:
        """Runs `kubectl get`, and parses the list as `kind`. Objects that are absent are left out."""
        answer = self.run("get", *arguments, "--ignore-not-found", "--output=json", text=text)
        try:
            return kind.model_validate_json(answer.strip() or "{}")
        except ValidationError:
            raise KubectlError(f"kubectl's answer is not a Kubernetes object: {answer[:200]!r}") from None
