"""Summaries as text for a terminal."""

from collections.abc import Mapping
from typing import Any

from gas_gym.utils.text import plain


def evaluation(summary: Mapping[str, Any]) -> str:
    """Return a line for each task, then the success rate and any score."""
    tasks = [task for task in summary["tasks"] if task["task"] is not None]
    lines = [
        f"Task {task['task']}: {task['success_rate']:.0%}, {task['mean_length']:.0f} steps each"
        for task in tasks
    ]
    low, high = summary["interval"]
    total = (
        f"Success rate: {summary['success_rate']:.1%} "
        f"(95% interval {low:.1%} to {high:.1%}, {summary['n_episodes']} episodes)"
    )
    score = [f"Score: {summary['score']:.1%} of the subtasks"] if "score" in summary else []
    env = [f"Env: {plain(summary['env'])}"] if summary.get("env") else []
    shares = [f"{share:.1%} {cause}" for cause, share in summary["causes"].items()]
    causes = [f"Failures: {', '.join(shares)}"] if shares else []
    return "\n".join([*env, *lines, *causes, total, *score])


def contents(summary: Mapping[str, Any]) -> str:
    """Return an agent's or a dataset's summary, one fact to a line."""
    sections = {"settings", "derived", "health", "warnings", "columns", "kinds"}
    lines = [f"{key}: {_inline(value)}" for key, value in summary.items() if key not in sections]
    for slot, pick in summary.get("kinds", {}).items():
        lines.append(f"{slot}: {pick['kind']} ({pick['reason']})")
    if summary.get("columns"):
        lines.append("columns:")
        lines += [
            f"  {each['name']}: {each['role']} ({each['evidence']})" for each in summary["columns"]
        ]
    if "settings" in summary:
        lines.append("settings:")
        for name, value in summary["settings"].items():
            lines.append(f"  {name}: {value}{' (derived)' if name in summary['derived'] else ''}")
        lines.append("health:")
        for check in summary["health"]:
            lines.append(f"  {check['name']}: {check['value']:.3f}, {check['problem'] or 'ok'}")
    else:
        lines += [f"warning: {warning}" for warning in summary["warnings"]] or ["health: ok"]
    return _printable(lines)


def bag(summary: Mapping[str, Any]) -> str:
    """Return the topics of some ROS bags as a table, and how to load them."""
    rows = [("topic", "type", "messages", "Hz")]
    for name, topic in summary["topics"].items():
        rate = f"{topic['rate']:.1f}" if topic["rate"] else "-"
        rows.append((name, topic["type"], f"{topic['messages']:,}", rate))
    names, types = (max(len(row[at]) for row in rows) for at in (0, 1))
    lines = [f"{summary['n_bags']} ROS bag(s), {summary['seconds']:,.1f} s"]
    lines += [f"{a:{names}}  {b:{types}}  {c:>9}  {d:>7}" for a, b, c, d in rows]
    if suggestion := summary["suggestion"]:
        lines += ["Try:", f"  {suggestion['call']}", f"  {suggestion['command']}"]
    else:
        lines.append("Name topics or their fields with --observation and --action, and a --rate.")
    return _printable([*lines, *(f"warning: {warning}" for warning in summary["warnings"])])


def _printable(lines: list[str]) -> str:
    # A file's own strings must not be able to drive the terminal.
    return "\n".join(line if line.isprintable() else ascii(line) for line in lines)


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_inline(item)}" for key, item in value.items())
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value) or "none"
    return "none" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
