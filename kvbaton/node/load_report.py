"""What a node tells routers of its load, so that they can place prompts and choose roles."""

from kvbaton.node.step_cost import Work
from kvbaton.node.step_sizer import StepSizer
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.wire.v1.node_pb2 import LoadReport


def report_load(
    schedulers: list[Scheduler], sizer: StepSizer, link_token_seconds: float, role_seconds: float
) -> LoadReport:
    """For any thread. DP ranks compute side by side, so their room adds up."""
    step_tokens, token_seconds = sizer.prefill_pace
    num_seqs = sum(each.num_reserved_seqs for each in schedulers) / len(schedulers)
    kv_usage = sum(each.kv_usage for each in schedulers) / len(schedulers)
    first = schedulers[0]
    target = sizer.current_target
    num_steps = max(
        (sequence.output_length for each in schedulers for sequence in list(each.running)), default=0
    )
    return LoadReport(
        backlog_tokens=sum(each.backlog for each in schedulers),
        step_tokens=step_tokens * len(schedulers),
        token_seconds=token_seconds / len(schedulers),
        link_token_seconds=link_token_seconds,
        fullness=max(sizer.decode_share, num_seqs / first.max_num_seqs, kv_usage),
        role_seconds=role_seconds,
        step_overhead=sizer.decode_seconds(Work(tokens=1)) / target,
        stream_seconds=num_steps * target if num_steps else 0.0,
    )
