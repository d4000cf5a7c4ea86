"""The counters of `torch.tpu.stats`."""

from torchtpu import tpu

clear_all = tpu.reset_stats


def metrics_report() -> str:
    return "\n".join(f"{name}: {value}" for name, value in tpu.stats().items())


short_metrics_report = metrics_report
