"""Scripted nodes on real gRPC ports, and a real router process in front of them."""

import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.core.node_auth import NodeAuthInterceptor
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.wire.v1 import generation_pb2, node_pb2, node_pb2_grpc

ROOT = Path(__file__).parents[2]
STOP, LENGTH = generation_pb2.FINISH_REASON_STOP, generation_pb2.FINISH_REASON_LENGTH


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def scores(token_id, alternatives):
    """Logprobs that tell which token they were made for."""
    top = range(100, 100 + alternatives)
    return generation_pb2.Logprobs(
        logprob=-token_id / 4, top_token_ids=top, top_logprobs=[-(i - 99) / 8 for i in top]
    )


def tokens(submit, ids, *, sample=0, finish=LENGTH):
    """What a decoder sends for one sample. With `finish=None` the sample goes on."""
    sampling, sent = submit.sampling, []
    for token_id in ids:
        logprobs = scores(token_id, sampling.logprobs) if sampling.HasField("logprobs") else None
        sent.append(
            node_pb2.Token(request=submit.request, sample=sample, token_id=token_id, logprobs=logprobs)
        )
    if sampling.HasField("prompt_logprobs"):
        sent[0].prompt_logprobs.extend(scores(i, sampling.prompt_logprobs) for i in submit.prompt[1:])
    if finish:
        sent[-1].finish_reason, sent[-1].is_stop_token = finish, finish == STOP
    return sent


class FakeNode(node_pb2_grpc.NodeAdminServicer):
    """As a decoder, it answers each submit with the `Token`s and `Failure`s that `script` returns."""

    def __init__(self, model, role="decoder", port=0, secret=b"", host="127.0.0.1", **info):
        digest = Checkpoint(str(model)).config.digest
        usual = {
            "state": "ready",
            "pid": 4242,
            "http_port": 9,
            "config_digest": digest,
            "max_model_len": 2048,
            "max_num_seqs": 256,
            "page_size": 16,
        }
        self.info = node_pb2.NodeInfo(role=role, **usual | info)
        self.reset()
        self._outbox, self._ended = queue.SimpleQueue(), set()
        options = [("grpc.max_receive_message_length", 64 << 20)]
        self._server = grpc.server(
            ThreadPoolExecutor(8),
            interceptors=[NodeAuthInterceptor(secret)] if secret else [],
            options=options,
        )
        node_pb2_grpc.add_NodeServicer_to_server(self, self._server)
        node_pb2_grpc.add_NodeAdminServicer_to_server(self, self._server)
        node_pb2_grpc.add_DecoderServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"{host}:{port}")
        self.address = f"{host}:{self.port}"
        self._server.start()

    def reset(self):
        """Back to repeating the prompt's last token, `max_tokens` times, or thrice if unlimited."""
        self.submits, self.cancels, self.roles = [], [], []
        self.script = lambda submit: [
            token
            for sample in range(submit.sampling.n or 1)
            for token in tokens(submit, submit.prompt[-1:] * self._length(submit), sample=sample)
        ]

    def _length(self, submit):
        wanted = submit.sampling.max_tokens
        return 3 if len(submit.prompt) + wanted == self.info.max_model_len else wanted

    def say(self, ids, finish=LENGTH):
        self.script = lambda submit: tokens(submit, ids, finish=finish)

    def send(self, *items, progressing=()):
        self._outbox.put(
            node_pb2.Outputs(
                tokens=[item for item in items if isinstance(item, node_pb2.Token)],
                failures=[item for item in items if isinstance(item, node_pb2.Failure)],
                prompt_logprobs=[item for item in items if isinstance(item, node_pb2.PromptLogprobs)],
                prefetched=[item for item in items if isinstance(item, node_pb2.Prefetched)],
                progressing=progressing,
            )
        )

    def hang_up(self):
        """Ends the stream, as a decoder's death does."""
        self._outbox, outbox = queue.SimpleQueue(), self._outbox
        self._ended.add(outbox)
        outbox.put(None)

    def stop(self):
        self._server.stop(0).wait()

    def Describe(self, request, context):
        return self.info

    def SetRole(self, request, context):
        self.info.current_role, self.info.load.role_seconds = request.role, 0
        self.roles.append(request.role)
        return self.info

    def Exchange(self, commands, context):
        self._outbox = outbox = queue.SimpleQueue()

        def read():
            try:
                for message in commands:
                    for submit in message.submits:
                        if outbox not in self._ended:
                            self._outbox = outbox  # The router that spoke last is the one that is answered.
                            self.submits.append(submit)
                            self.send(*self.script(submit))
                    self.cancels += message.cancels
            except grpc.RpcError:
                pass
            finally:
                outbox.put(None)

        threading.Thread(target=read, daemon=True).start()
        return iter(outbox.get, None)


class RouterProcess:
    def __init__(self, model, *flags, constants=None, environment=None, program=""):
        """`constants` maps dotted names to values that replace the router's own. `program` runs first."""
        program += "".join(
            f"import {name.rpartition('.')[0]}; {name} = {value!r}; "
            for name, value in (constants or {}).items()
        )
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        ports = ["--port", "0", "--grpc-port", "0"]
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                f"{program}import runpy; runpy.run_module('kvbaton', run_name='__main__')",
                "router",
                str(model),
                *ports,
                *flags,
            ],
            cwd=ROOT,
            env=os.environ | (environment or {}),
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        line = self.process.stdout.readline()
        assert line.startswith("listening "), self.log
        addresses = dict(word.split("=") for word in line.split()[1:])
        self.url, self.grpc_address = f"http://{addresses['http']}", addresses["grpc"]
        self.http = httpx.Client(base_url=self.url, timeout=30, trust_env=False)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def states(self):
        return [node["state"] for node in self.http.get("/v1/cluster").json()["nodes"]]

    def wait_until_ready(self):
        eventually(lambda: set(self.states()) == {"ready"})
        return self

    def complete(self, **body):
        return self.http.post("/v1/completions", json={"prompt": [5, 6], "max_tokens": 2, **body})

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(s.value for family in families for s in family.samples if s.name == f"kvbaton_{name}")

    def stop(self):
        self.http.close()
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.communicate(timeout=20)
        finally:
            self.process.kill()
        assert self.process.returncode == 0, self.log
        assert "Traceback" not in self.log, self.log
        self._log.close()
