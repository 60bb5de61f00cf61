"""A real Kubernetes control plane on a namespace host: etcd, the API server, the controller manager, the scheduler."""

import contextlib
import ctypes
import http.client
import json
import os
import secrets
import shutil
import socket
import ssl
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.hosts import MNLAUNCH, Network
from tests.support.slurm import until

INSTALLED = Path(__file__).parents[2] / "build/kubernetes/bin"  # by .ci/run
PROGRAMS = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "openssl"]
PORT = 6443
CONTROLLERS = "job-controller,endpointslice-controller,garbage-collector-controller,serviceaccount-controller"
CLONE_NEWNET = 0x40000000


def socket_on(host):
    """A socket stays in the namespace that it was made in, and only a thread that ends here enters that."""

    def make():
        with open(f"/run/netns/{host.namespace}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        return socket.socket()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()


class ControlPlane:
    """`with ControlPlane(3) as cluster:` also has 3 hosts for pods. Its programs run only on the host `control`."""

    def __init__(self, pod_hosts):
        self.network = Network(pod_hosts + 1, [*(f"pod-{index}" for index in range(pod_hosts)), "control"])
        *self.pod_hosts, self.host = self.network.hosts
        self._token = secrets.token_hex(16)
        self.colleague = secrets.token_hex(16)  # the token of a second user

    def __enter__(self):
        path = f"{INSTALLED}{os.pathsep}{os.environ['PATH']}"
        if not all(shutil.which(program, path=path) for program in PROGRAMS):
            pytest.skip("needs conda-forge's kubernetes-server, kubernetes-client and etcd, which .ci/run installs")
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kubernetes-")))
            self.env = {"PATH": path, "KUBECONFIG": str(self.folder / "kubeconfig")}
            self.env |= {"KUBECACHEDIR": str(self.folder / "cache"), "NO_PROXY": "*", "no_proxy": "*"}
            self.env["KUBERNETES_SERVICE_HOST"] = ""  # should the tests themselves run in a pod
            stack.enter_context(self.network)
            self._start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        folder, address = self.folder, self.host.address
        self.key, self.certificate = folder / "key.pem", folder / "certificate.pem"
        subject = ["-subj", "/CN=control", "-addext", f"subjectAltName=IP:{address}"]
        files = ["-keyout", self.key, "-out", self.certificate]
        self.host.run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
        self._tls = ssl.create_default_context(cafile=self.certificate)
        (folder / "tokens.csv").write_text(
            f"{self._token},tester,1,system:masters\n{self.colleague},colleague,2,system:masters\n"
        )
        server = {"server": f"https://{address}:{PORT}", "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "tester", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "tester"}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        api_server = {
            "etcd-servers": "http://127.0.0.1:2379",
            "advertise-address": address,
            "secure-port": PORT,
            "tls-cert-file": self.certificate,
            "tls-private-key-file": self.key,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "test",
            "service-account-key-file": self.key,
            "service-account-signing-key-file": self.key,
            "service-cluster-ip-range": "10.96.0.0/24",
            "kubelet-preferred-address-types": "InternalIP",
            # `kubectl exec` then reaches the stand-in for the kubelet as a WebSocket, and not as SPDY.
            "feature-gates": "TranslateStreamCloseWebsocketRequests=false",
            "disable-admission-plugins": "TaintNodesByCondition",  # no kubelet would say that a node is ready
        }
        self._daemons = [self.start(["etcd", f"--data-dir={folder}/etcd"])]
        self._daemons.append(self.start(["kube-apiserver", *(f"--{key}={value}" for key, value in api_server.items())]))
        until(lambda: self._answers("/readyz"), self._logs)
        client = [f"--kubeconfig={folder}/kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self._daemons.append(self.start(["kube-controller-manager", *client, f"--controllers={CONTROLLERS}"]))
        self._daemons.append(self.start(["kube-scheduler", *client]))
        until(lambda: self._answers("/api/v1/namespaces/default/serviceaccounts/default"), self._logs)

    def _answers(self, path):
        assert all(daemon.popen.poll() is None for daemon in self._daemons), self._logs()
        with contextlib.suppress(OSError):
            return self._request("GET", path)[0] == 200

    def _logs(self):
        return "Kubernetes:\n" + "\n".join(daemon.so_far().output[-3000:] for daemon in self._daemons)

    def _request(self, method, path, body=None):
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        with contextlib.closing(http.client.HTTPConnection(self.host.address, PORT)) as connection:
            connection.auto_open = False  # it must not dial from outside the namespace
            connection.sock = self._tls.wrap_socket(socket_on(self.host), server_hostname=self.host.address)
            connection.sock.settimeout(60)
            connection.sock.connect((self.host.address, PORT))
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()

    def api(self, method, path, body=None):
        """The answer, or None for an object that is not there."""
        status, answer = self._request(method, path, body)
        assert status < 300 or status == 404, answer
        return json.loads(answer) if status < 300 else None

    def namespace(self, name, labels=()):
        """Makes one, and returns its path in the API."""
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": dict(labels)}})
        until(lambda: self._answers(f"/api/v1/namespaces/{name}/serviceaccounts/default"), self._logs)
        return f"/api/v1/namespaces/{name}"

    def start(self, command, env=None, cwd=None):
        return self.host.start(command, {**self.env, **(env or {})}, cwd)

    def kubectl(self, *arguments):
        result = self.start(["kubectl", *arguments]).wait(120)
        assert result.returncode == 0, result.output
        return result.stdout

    def submit(self, job_file, *flags, env=None):
        return self.start([*MNLAUNCH, "submit", job_file, "--no-data-check", *flags], env, job_file.parent)
