"""One request followed through the JSON logs of real nodes, which two routers share."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import torch

from kvbaton.core import logs
from kvbaton.models import progress
from kvbaton.models.sources import Dummies
from tests.router.fakes import RouterProcess
from tests.support.cluster import Cluster, Process
from tests.text.tokenizer_kinds import TEMPLATE

SWITCH = {"properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "light", "parameters": SWITCH}}]


def test_two_routers_share_real_nodes_whose_logs_name_each_request(tiny, tmp_path, capfd):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (config := tmp_path / "serve.yaml").write_text(
        f"model: {model}\nlog-format: json\nenable-log-requests: true\n"
    )
    environment = {"KVBATON_CLUSTER_SECRET": "ours", "KVBATON_MAX_NUM_SEQS": "1"}
    with Process("serve", "--config", config, "--max-num-seqs", 256, environment=environment) as serve:
        nodes = {node["role"]: node["address"] for node in Cluster(serve).wait_until_ready(2).nodes()}
        flags = ["--prefill", nodes["prefiller"], "--decode", nodes["decoder"]]
        second = RouterProcess(model, *flags, environment=environment)

        def ask(url, name):
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
                choices = client.chat.completions.create(
                    model="",
                    messages=[{"role": "user", "content": "a secret"}],
                    tools=TOOLS,
                    tool_choice="required",
                    parallel_tool_calls=False,
                    n=2,
                    seed=1,
                    extra_headers={"X-Request-Id": name},
                    extra_body={"cache_salt": name},
                ).choices
            assert {choice.finish_reason for choice in choices} == {"tool_calls"}
            return [json.loads(call.function.arguments) for c in choices for call in c.message.tool_calls]

        try:
            with ThreadPoolExecutor() as pool:
                one, two = pool.map(
                    ask, [f"http://{serve.http}", second.wait_until_ready().url], ["one", "two"]
                )
        finally:
            second.stop()
        assert one == two
        assert [type(arguments["on"]) for arguments in one] == [bool, bool]
    written = capfd.readouterr().err
    lines = [json.loads(line) for line in written.splitlines() if line.startswith("{")]
    for name, processes in (("one", {"serve", "prefiller", "decoder"}), ("two", {"prefiller", "decoder"})):
        assert {line["process"] for line in lines if line.get("request_id") == name} == processes
    assert "a secret" not in written


def test_no_field_can_begin_a_line_of_text():
    record = logging.makeLogRecord({"msg": "failed", **logs.about("a\n12:00:00 router INFO forged")})
    assert "\n" not in logs._Text("router").format(record)


def test_loading_reports_its_layer(monkeypatch, caplog):
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    source = progress.Reported(Dummies(torch.float32, torch.device("cpu")), layers=4)
    with caplog.at_level(logging.INFO, "kvbaton"):
        source.read("model.layers.2.mlp.up_proj.weight", (2, 2), (slice(None),), False)
    assert "layer 3 of 4" in caplog.text
