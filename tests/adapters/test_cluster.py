"""Adapters through the router, with prefiller and decoder split differently."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import KINDS, save_kinds
from tests.support.checkpoints import random_prompt
from tests.support.cluster import Cluster, Process


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    listed, allowed = tmp_path_factory.mktemp("listed"), tmp_path_factory.mktemp("allowed")
    oracles = save_kinds(listed, tiny())
    for name in KINDS:
        shutil.copytree(listed / name, allowed / "team" / name)
    (allowed / "link").symlink_to(listed / "all")
    flags = ("--device", "cpu", "--min-remote-prefill", 0, "--decode-tp", 2, "--served-model-name", "base")
    lora = (
        "--max-loras",
        2,
        "--lora-folder",
        allowed,
        "--lora-modules",
        *(f"{n}={listed / n}" for n in KINDS),
    )
    with Process("serve", tiny(), *flags, *lora) as serve:
        yield Cluster(serve).wait_until_ready(2), oracles, listed


def test_three_adapters_and_the_base_in_two_slots_equal_peft(served):
    cluster, oracles, _ = served
    asked = [(name, random_prompt(length)) for length in (40, 90, 7) for name in oracles]
    with ThreadPoolExecutor(len(asked)) as pool:
        answers = list(pool.map(lambda each: cluster.complete(each[1], model=each[0] or "base"), asked))
    for (name, prompt), answer in zip(asked, answers, strict=True):
        oracles[name].check(prompt, *answer)
    assert len({tuple(tokens) for tokens, _ in answers}) == len(asked)
    assert cluster.metric("decoder", "prompt_tokens_total") == len(asked)
    cluster.wait_until_clean()


def test_adapters_are_loaded_replaced_and_unloaded_at_run_time(served):
    cluster, oracles, _ = served
    post, prompt, name = cluster.client.post, random_prompt(50), "<b>new\n"
    for kind in ("few", "mixed"):
        body = {"lora_name": name, "lora_path": f"team/{kind}", "load_inplace": True}
        assert post("/v1/load_lora_adapter", json=body).json()["parent"] == "base"
        oracles[kind].check(prompt, *cluster.complete(prompt, model=name))
    assert [each["id"] for each in cluster.client.get("/v1/models").json()["data"]] == ["base", *KINDS, name]
    assert [post("/v1/unload_lora_adapter", json={"lora_name": name}).status_code for _ in "12"] == [200, 404]
    assert post("/v1/completions", json={"model": name, "prompt": prompt}).status_code == 404


def test_only_new_names_and_the_allowed_folder_are_taken(served):
    cluster, _, listed = served
    for name, path, message in (
        ("x", str(listed / "all"), "no folder within"),
        ("x", f"../{listed.name}/all", "no folder within"),
        ("x", "link", "no folder within"),
        ("x", "a\0b", "no folder within"),
        ("x", "team", "no adapter_config.json"),
        ("base", "team/all", "is taken"),
        ("few", "team/all", "is taken"),
    ):
        response = cluster.client.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path})
        assert (response.status_code, message in response.json()["error"]["message"]) == (400, True)
