import json
import subprocess
import sys


def test_bench_decode_measures_both_depths_and_finds_zombies_only_in_the_pipeline(tiny, tmp_path):
    flags = ["--device", "cpu", "--streams", "2", "--context", "20", "--seconds", "0.3", "--answer", "4"]
    output = tmp_path / "results.json"
    command = [sys.executable, "-m", "kvbaton", "bench", "decode", tiny(), *flags, "--output", output]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    results = json.loads(output.read_text())
    assert results["version"] == 1
    assert "predicted gain" in printed
    readings = {(each["workload"], each["depth"]): each for each in results["readings"]}
    assert readings["schema", 2]["tokens_per_second"] > 0
    assert readings["short answers", 1]["zombie_share"] == 0 < readings["short answers", 2]["zombie_share"]
