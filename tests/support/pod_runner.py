"""Stands in for the kubelets and the cluster's DNS: it runs the pods that the real scheduler has placed.

A pod gets a namespace host of its own, with its host name, and its command is process 1 there, with the pod's
variables and mounts. An image is a PATH, and a claim is a folder. No pod is ever marked ready.
"""

import base64
import contextlib
import hashlib
import http.server
import itertools
import json
import re
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil

from tests.support.hosts import Host, Process
from tests.support.kubernetes import socket_on

NODES = ["gpu-a", "gpu-b"]
IMAGE = "mnlaunch:test"
LOG_PORT = 10250


class CannotStart(Exception):
    """With the reason and the message that a kubelet would give."""


@dataclass
class Container:
    pod: dict
    host: Host
    hosts_file: Path
    process: Process
    terminated_at: float | None = None
    killed: bool = False
    reported: bool = False
    on_a_dead_node: bool = False  # nobody reports on it, or confirms its deletion
    kill_status: int = 137
    refuses_exec: bool = False

    @property
    def log(self):
        return self.process.so_far().stdout

    def send(self, signum):
        """To process 1, and to no other."""
        self.killed |= signum == signal.SIGKILL
        with contextlib.suppress(psutil.Error):
            for first in psutil.Process(self.process.popen.pid).children():
                first.send_signal(signum)


def expand(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: env.get(match[1], match[0]) if match[1] else "$", text)


class PodRunner:
    def __init__(self, cluster):
        self._cluster, self._api = cluster, cluster.api
        self.images = {IMAGE: f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        self.claims = {}
        self.containers = {}  # by the pod's name
        self._hosts = itertools.cycle(cluster.pod_hosts)
        self._ended, self._problem = threading.Event(), None

    def __enter__(self):
        for name in NODES:
            capacity = {"cpu": "2", "memory": "64Gi", "pods": "10"}
            status = {"capacity": capacity, "allocatable": capacity}
            status["addresses"] = [{"type": "InternalIP", "address": self._cluster.host.address}]
            status["daemonEndpoints"] = {"kubeletEndpoint": {"Port": LOG_PORT}}
            self._api("POST", "/api/v1/nodes", {"metadata": {"name": name}, "status": status})
        self._logs = _log_server(self._cluster, self.containers)
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._run, self._logs.serve_forever)]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._logs.shutdown()
        for thread in self._threads:
            thread.join(120)
        self._logs.server_close()

    def of(self, namespace, index=None):
        """The containers of a namespace, oldest first."""
        assert self._problem is None, repr(self._problem)
        found = [one for one in list(self.containers.values()) if one.pod["metadata"]["namespace"] == namespace]
        return [one for one in found if index is None or one.host.name.endswith(f"-{index}")]

    def claim(self, namespace, name, folder):
        spec = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = {**spec, "capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
        self._api("POST", "/api/v1/persistentvolumes", {"metadata": {"name": f"{namespace}-{name}"}, "spec": volume})
        spec |= {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": f"{namespace}-{name}"}
        metadata = {"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        self._api(
            "POST", f"/api/v1/namespaces/{namespace}/persistentvolumeclaims", {"metadata": metadata, "spec": spec}
        )
        self.claims[namespace, name] = folder

    def _run(self):
        try:
            while not self._ended.wait(0.25):
                for pod in self._api("GET", "/api/v1/pods")["items"]:
                    if pod["spec"].get("nodeName"):
                        self._sync(pod)
                self._publish_names()
        except BaseException as problem:
            self._problem = problem
            raise

    def _sync(self, pod):
        metadata, container = pod["metadata"], self.containers.get(pod["metadata"]["name"])
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        deleted = "deletionTimestamp" in metadata
        if container and container.on_a_dead_node:
            return
        if container and container.process.popen.poll() is None:
            if deleted and not container.terminated_at:
                container.terminated_at = time.monotonic()
                container.send(signal.SIGTERM)
            if deleted and time.monotonic() - container.terminated_at > metadata["deletionGracePeriodSeconds"]:
                container.send(signal.SIGKILL)
        elif container and not container.reported:
            container.reported, code = True, container.process.popen.returncode
            end = {
                "exitCode": container.kill_status if container.killed else code,
                "reason": "Error" if code else "Completed",
            }
            end["message"] = container.log[-2048:] if code else ""
            end["finishedAt"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            self._report(path, pod, "Failed" if code else "Succeeded", {"terminated": end})
        elif deleted:
            if not container:
                self._api("PATCH", f"{path}/status", {"status": {"phase": "Failed"}})
            self._api("DELETE", path, {"gracePeriodSeconds": 0})
        elif not container:
            try:
                container = self.containers[metadata["name"]] = self._start(pod)
                self._report(path, pod, "Running", {"running": {}}, podIP=container.host.address)
            except CannotStart as cause:
                self._report(path, pod, "Pending", {"waiting": {"reason": cause.args[0], "message": cause.args[1]}})

    def _report(self, path, pod, phase, state, **more):
        (spec,) = pod["spec"]["containers"]
        status = {"name": spec["name"], "image": spec["image"], "ready": False, "restartCount": 0, "state": state}
        self._api("PATCH", f"{path}/status", {"status": {"phase": phase, "containerStatuses": [status], **more}})

    def _start(self, pod):
        (spec,) = pod["spec"]["containers"]
        if spec["image"] not in self.images:
            raise CannotStart("ErrImagePull", f'failed to pull image "{spec["image"]}": not found')
        env = self._variables(pod, spec)
        host = replace(next(self._hosts), name=pod["spec"]["hostname"])
        assert not host.pids(), "too few hosts for the pods"
        etc = self._cluster.folder / pod["metadata"]["name"] / "etc"
        etc.mkdir(parents=True)
        (etc / "hosts").touch()
        hosts_file = etc.with_name("hosts")
        hosts_file.write_text(f"127.0.0.1 localhost\n{host.address} {host.name}\n")
        (etc / "nsswitch.conf").write_text((host.etc / "nsswitch.conf").read_text())
        mounts = [self._mount(pod, mount, etc) for mount in spec["volumeMounts"]]
        steps = [
            ["mount", "-t", "overlay", "overlay", "-o", f"lowerdir={etc}:/etc", "/etc"],
            ["mount", "--bind", hosts_file, "/etc/hosts"],
            *filter(None, mounts),
            ["cd", spec.get("workingDir", "/")],
            ["exec", "env", "-i", *map("=".join, env.items())],
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps) + ' "$@" 2>&1'
        command = [expand(word, env) for word in [*spec["command"], *spec["args"]]]
        process = host.start(["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, "sh", *command])
        return Container(pod, host, hosts_file, process)

    def _variables(self, pod, spec):
        env = {"PATH": self.images[spec["image"]], "HOME": str(Path.home()), "HOSTNAME": pod["spec"]["hostname"]}
        env["KUBERNETES_SERVICE_HOST"] = self._cluster.host.address
        for variable in spec["env"]:
            source = variable.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                secret = self._api(
                    "GET", f"/api/v1/namespaces/{pod['metadata']['namespace']}/secrets/{reference['name']}"
                )
                if not secret and reference.get("optional"):
                    continue
                if not secret:
                    raise CannotStart("CreateContainerConfigError", f'secret "{reference["name"]}" not found')
                value = base64.b64decode(secret["data"][reference["key"]]).decode()
            elif source:
                part, field, key = re.fullmatch(
                    r"(\w+)\.(\w+)(?:\['(.*)'\])?", source["fieldRef"]["fieldPath"]
                ).groups()
                value = pod[part][field][key] if key else pod[part][field]
            else:
                value = expand(variable["value"], env)
            env[variable["name"]] = value
        return env

    def _mount(self, pod, mount, etc):
        """The command that mounts it, unless it is in the overlay of /etc."""
        namespace, path = pod["metadata"]["namespace"], mount["mountPath"]
        (volume,) = [one for one in pod["spec"]["volumes"] if one["name"] == mount["name"]]
        if "configMap" in volume:
            folder = etc / Path(path).relative_to("/etc")
            folder.mkdir()
            config_map = self._api("GET", f"/api/v1/namespaces/{namespace}/configmaps/{volume['configMap']['name']}")
            for name, text in config_map["data"].items():
                (folder / name).write_text(text)
        elif "emptyDir" in volume:
            return ["mount", "-t", "tmpfs", "tmpfs", path]
        elif "persistentVolumeClaim" in volume:
            return ["mount", "--bind", self.claims[namespace, volume["persistentVolumeClaim"]["claimName"]], path]
        else:
            assert path.endswith("/serviceaccount"), volume  # the API server adds it, and mnlaunch does not read it

    def _publish_names(self):
        """As DNS does: HOST.SERVICE, for the endpoints that the real controller calls ready."""
        records = [
            (one["metadata"]["namespace"], f"{address} {end['hostname']}.{service}\n")
            for one in self._api("GET", "/apis/discovery.k8s.io/v1/endpointslices")["items"]
            for service in [one["metadata"]["labels"]["kubernetes.io/service-name"]]
            for end in one.get("endpoints") or ()
            for address in end["addresses"]
            if "hostname" in end and end["conditions"]["ready"]
        ]
        for container in self.containers.values():
            lines = ["127.0.0.1 localhost\n", f"{container.host.address} {container.host.name}\n"]
            lines += sorted(line for namespace, line in records if namespace == container.pod["metadata"]["namespace"])
            if container.hosts_file.read_text() != "".join(lines):
                with container.hosts_file.open("r+") as file:  # in place, since it is mounted, and never empty
                    file.write("".join(lines))
                    file.truncate()


def _execute(request, container):
    """Runs a command in the container's namespaces, and sends its output and status as a kubelet's WebSocket does."""
    if container.refuses_exec:
        return request.send_error(403)
    key = request.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # from RFC 6455
    request.protocol_version = "HTTP/1.1"
    request.send_response(101)
    request.send_header("Upgrade", "websocket")
    request.send_header("Connection", "Upgrade")
    request.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode())
    request.send_header("Sec-WebSocket-Protocol", "v5.channel.k8s.io")
    request.end_headers()

    def send(channel, data):
        payload = bytes([channel]) + data
        length = bytes([len(payload)]) if len(payload) < 126 else b"\x7e" + len(payload).to_bytes(2)
        request.wfile.write(b"\x82" + length + payload)

    (first,) = psutil.Process(container.process.popen.pid).children()
    words = parse_qs(urlsplit(request.path).query)["command"]
    command = [shutil.which("nsenter"), f"--target={first.pid}", "--mount", "--uts", "--net", "--pid", "--wd", *words]
    with (
        subprocess.Popen(command, env=first.environ(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
        contextlib.suppress(OSError),
    ):
        while data := process.stdout.read1(1 << 14):
            send(1, data)
        send(3, json.dumps({"status": "Failure" if process.wait() else "Success"}).encode())
        request.wfile.write(b"\x88\x02\x03\xe8")  # a normal close
        request.rfile.read(1)
    request.close_connection = True


def _log_server(cluster, containers):
    """What the API server asks a kubelet for `kubectl logs` and `kubectl exec`. A log always starts from line 1."""

    class Logs(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.startswith("/exec/"):
                return _execute(self, containers[self.path.split("/")[3]])
            container, sent, running = containers[self.path.split("/")[3]], 0, True
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(OSError):
                while running:
                    running = container.process.popen.poll() is None or container.on_a_dead_node
                    running = running and "follow=true" in self.path
                    for line in container.log.split("\n")[sent:-1]:
                        sent += 1
                        stamp = f"2020-01-01T00:00:00.{sent:09}Z " if "timestamps=true" in self.path else ""
                        self.wfile.write(f"{stamp}{line}\n".encode())
                    time.sleep(0.2)

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer((cluster.host.address, LOG_PORT), Logs, bind_and_activate=False)
    server.socket.close()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cluster.certificate, cluster.key)
    server.socket = tls.wrap_socket(socket_on(cluster.host), server_side=True)
    server.socket.bind(server.server_address)
    server.socket.listen()
    return server
