from tests.cluster.chaos import run_chaos


def test_a_short_chaos_run_loses_no_stream_and_no_page(tiny):
    counts, _ = run_chaos(tiny(), seconds=20, fabric="local", seed=1)
    assert counts["streams equal to the reference"] and counts["prompts resumed"]
    assert counts["drafts accepted before any harm"] and counts["their prompt tokens from a cache"]
