"""A cluster of real processes, used over HTTP as a client would."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families


class Process:
    """`kvbaton ARGUMENTS` on free ports. `prefix` is a command that it runs under, and `module` what
    runs in place of `kvbaton`."""

    def __init__(self, *arguments, prefix=(), module=("kvbaton",), environment=None):
        ports = [] if "--grpc-port" in arguments else ["--port", "0", "--grpc-port", "0"]
        command = [*prefix, sys.executable, "-m", *map(str, (*module, *arguments)), *ports]
        self.process = subprocess.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env=os.environ | (environment or {}),
            stdout=subprocess.PIPE,
            text=True,
        )
        self.http, self.grpc = re.fullmatch(
            r"listening http=(\S+) grpc=(\S+)\n", self.process.stdout.readline()
        ).groups()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
            self.process.stdout.close()


class Cluster:
    def __init__(self, front):
        self._front = front
        self.client = httpx.Client(base_url=f"http://{front.http}", timeout=120, trust_env=False)

    def wait_until_ready(self, nodes=1):
        def ready():
            assert self._front.process.poll() is None
            healthy = self.client.get("/health").is_success
            return healthy and sum(node["state"] == "ready" for node in self.nodes()) >= nodes

        wait_until(ready, seconds=500)
        return self

    def nodes(self, role=None):
        return [
            node for node in self.client.get("/v1/cluster").json()["nodes"] if role in (None, node["role"])
        ]

    def metric(self, role, name):
        urls = ["/metrics"] if role == "router" else [node["metrics_url"] for node in self.nodes(role)]
        pages = [self.client.get(url).text for url in urls]
        families = [family for page in pages for family in text_string_to_metric_families(page)]
        return sum(
            each.value for family in families for each in family.samples if each.name == f"kvbaton_{name}"
        )

    def complete(self, prompt, **settings):
        """(token ids, their logprobs)"""
        body = {"prompt": prompt, "max_tokens": 20, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        response = self.client.post("/v1/completions", json=body | {"return_token_ids": True} | settings)
        assert response.is_success, response.text
        [choice] = json.loads(response.text)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def check(self, oracle, prompts, **options):
        """Sends all prompts at once, and compares each answer with the oracle's. Returns the errors."""
        errors = []
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = list(pool.map(self.complete, prompts))
        for prompt, (tokens, logprobs) in zip(prompts, answers, strict=True):
            assert len(tokens) == 20
            errors += oracle.check(prompt, tokens, logprobs, **options)
        self.wait_until_clean()
        return errors

    def wait_until_clean(self):
        wait_until(lambda: not any(node["pages_in_use"] for node in self.nodes()), seconds=5)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
