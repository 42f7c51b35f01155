"""The results as text."""

from typing import Any

from peers.tables import Cells, table

from gpu_check.running import Result

_NOT_FIGURES = ("part", "name", "library", "passed", "error", "skipped", "took_seconds", "settings")


def machine_line(machine: dict[str, Any]) -> str:
    return f"{machine['hardware']}; {', '.join(f'{name} {number}' for name, number in machine['versions'].items())}"


def result_line(result: Result) -> str:
    title = f"{result['part']}, {result['name']}"
    if "skipped" in result:
        return f"skipped {title}: {result['skipped']}"
    if "error" in result:
        return f"FAILED  {title}:\n{result['error']}"
    figures = [
        f"{name.replace('_', ' ')} {value:.3g}" if isinstance(value, float) else f"{name.replace('_', ' ')}: {value}"
        for name, value in result.items()
        if name not in _NOT_FIGURES and value != []
    ]
    verdict = "ok     " if result["passed"] else "FAILED "
    return f"{verdict} {title} ({result['took_seconds']:.0f} s): {'; '.join(figures)}"


def failures(results: list[Result], *, of_peers: bool = False) -> list[str]:
    return [
        f"{result['part']}, {result['name']}"
        for result in results
        if result.get("passed") is False and (result["library"] != "ldata") == of_peers
    ]


def report(results: list[Result], machine: dict[str, Any]) -> str:
    """Returns the speeds as a Markdown table, and the verdict."""
    rows = []
    for part in dict.fromkeys(result["part"] for result in results):
        timed = [result for result in results if result["part"] == part and "time" in result]
        if ours := [result for result in timed if result["library"] == "ldata"]:
            fastest = min(ours, key=lambda result: result["time"])
            rows += [_speed(result, fastest, machine["peak_flops"]) for result in timed]
    lines = ["", table(rows), ""] if rows else [""]
    if failed := failures(results, of_peers=True):
        lines.append(f"These peers did not run, which says nothing about ldata: {'; '.join(failed)}.")
    if not machine["gpus"]:
        lines.append("Without a GPU, its kernels, its memory and waits for it were not checked.")
    passed = sum(result.get("passed") is True and result["library"] == "ldata" for result in results)
    failed = failures(results)
    lines.append(f"Checks of ldata: {passed} passed, {len(failed)} failed" + "".join(f"\n  {each}" for each in failed))
    return "\n".join(lines)


def _speed(result: Result, ours: Result, peak_flops: float | None) -> Cells:
    """All sides train on the same rows, so the tokens and the operations are those that ldata has counted."""
    seconds = result["time"]
    return {
        "comparison": result["part"],
        "side": result["name"].replace(":", ", "),
        "tokens a second": f"{ours['tokens'] / seconds:,.0f}",
        "time over ldata's best": f"{seconds / ours['time']:.2f}",
        "MFU": f"{ours['flops'] / seconds / peak_flops:.0%}" if peak_flops else "",
        "peak GB": f"{result['peak_mb'] / 1000:.1f}",
        "estimate": f"{result['estimate_mb'] / 1000:.1f}" if "estimate_mb" in result else "",
        "waiting": f"{result['wait_share']:.2%}" if "wait_share" in result else "",
    }
