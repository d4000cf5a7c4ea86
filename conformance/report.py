"""Turns results into the support table."""


def summary(results):
    lines = ["| dtype | Entries | Pass | Pass with no fallback | Wrong | Raise |", "|---" * 6 + "|"]
    for dtype in dict.fromkeys(result.dtype for result in results):
        counted = [r for r in results if r.dtype == dtype and r.outcome != "absent"]
        passed = [r for r in counted if r.outcome == "pass"]
        native = [r for r in passed if not r.fallbacks]
        shares = [
            f"{len(part)} ({len(part) / max(len(counted), 1):.1%})" for part in (passed, native)
        ]
        failures = [sum(r.outcome == kind for r in counted) for kind in ("wrong", "error")]
        lines.append("| " + " | ".join(map(str, [dtype, len(counted), *shares, *failures])) + " |")
    return "\n".join(lines)
