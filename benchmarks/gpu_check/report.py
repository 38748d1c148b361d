"""The report, in Markdown. It is written again after each finding, so that even a killed run leaves one."""

import datetime
import time

from .findings import FAILED, NOT_RUN, PEER_FAILED, Machine, Problem, Summary, Timing

OURS, BANDWIDTH, CUSPARSE = "structmat", "copy bandwidth", "CSR by hand"
FASTEST, ON_CPU = "the fastest peer", "structmat on the CPU"
#: Cases, what structmat is compared with, and the ratio to reach.
TARGETS = [
    (("grid", "grid-single"), CUSPARSE, 3),
    (("grid", "grid-single", "grid-per-sample"), "compiled slices", 1.5),
    (("grid", "grid-single", "grid-per-sample"), BANDWIDTH, 0.7),
    (("graph",), CUSPARSE, 1.3),
    (("layer-1", "layer-10", "triangular"), "masked dense", 0.9),
    (("relations", "voxels"), FASTEST, 1.5),
    (("photos",), ON_CPU, 20),
]
TARGETED = {case for cases, _, _ in TARGETS for case in cases}
SHOWN_LINES, SHOWN_CHARACTERS = 25, 300


def table(heading, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def quoted(text):
    """The end of an error's text, as a code block."""
    return "\n".join(f"    {line[:SHOWN_CHARACTERS]}" for line in text.strip().splitlines()[-SHOWN_LINES:])


class Report:
    def __init__(self, path):
        self.path, self.start, self.finished = path, time.monotonic(), False
        self.machine, self.findings = None, []
        path.parent.mkdir(parents=True, exist_ok=True)
        self.write()

    def extend(self, findings):
        for finding in findings:
            if isinstance(finding, Machine):
                self.machine = finding
            else:
                self.findings.append(finding)
            if line := self.progress(finding):
                print(f"{time.monotonic() - self.start:4.0f} s  {line}", flush=True)
            self.write()

    def progress(self, finding):
        if isinstance(finding, Timing) and finding.seconds:
            return f"raced {finding.case}, {finding.dtype}, {finding.mode}"
        if isinstance(finding, Problem) and finding.kind == FAILED:
            return f"FAILED {finding.where}\n{quoted(finding.text)}"
        return f"{finding.part}: {finding.text}" if isinstance(finding, Summary) else None

    def finish(self):
        self.finished = True
        self.write()

    def all(self, kind):
        return [finding for finding in self.findings if isinstance(finding, kind)]

    def problems(self, kind):
        return [found for found in self.all(Problem) if found.kind == kind]

    @property
    def failed(self):
        return bool(self.problems(FAILED))

    def verdict(self):
        count = len(self.problems(FAILED))
        text = f"Failed: {count} failure{'s' * (count > 1)}." if count else "Passed."
        if not self.finished:
            text = f"Unfinished, with {count} failures so far."
        if self.machine and not self.machine.on_gpu:
            return (
                f"{text} Nothing ran on a GPU: this was a rehearsal on the CPU, and its figures mean nothing."
            )
        return (
            f"{text} The sizes were toys, and the figures mean nothing."
            if self.machine and self.machine.toy
            else text
        )

    def ratios(self, timing):
        """How many times faster structmat is than each peer, and its share of the copy bandwidth."""
        if OURS not in timing.seconds:
            return {}
        ours = timing.seconds[OURS]
        ratios = {name: seconds / ours for name, seconds in timing.seconds.items() if name != OURS}
        ratios |= {FASTEST: min(ratios.values())} if ratios else {}
        return ratios | (
            {BANDWIDTH: timing.least_bytes / self.machine.bandwidth / ours} if timing.least_bytes else {}
        )

    def races(self):
        rows = []
        for timing in sorted(self.all(Timing), key=lambda timing: self.machine.cases.index(timing.case)):
            ratios = self.ratios(timing)
            for name, seconds in sorted(timing.seconds.items(), key=lambda item: (item[0] != OURS, item[1])):
                ratio = f"{ratios[name]:.2f}×" if name in ratios else ""
                share = f"{ratios[BANDWIDTH]:.0%}" if name == OURS and BANDWIDTH in ratios else ""
                rows.append([*timing[:3], name, f"{seconds * 1e3:.3f}", ratio, share])
        heading = ["case", "dtype", "mode", "contender", "ms", "ratio", f"share of {BANDWIDTH}"]
        note = f"A ratio is the peer's time over structmat's. On a GPU, \"{CUSPARSE}\" is cuSPARSE."
        return ["## Races", note, table(heading, rows)] if rows else []

    def targets(self):
        rows = []
        for cases, other, least in TARGETS:
            show = "{:.0%}".format if other == BANDWIDTH else "{:.2f}×".format
            for case in cases:
                timings = [t for t in self.all(Timing) if t.case == case and other in self.ratios(t)]
                for timing in timings:
                    ratio = self.ratios(timing)[other]
                    rows.append(
                        [*timing[:3], other, show(least), show(ratio), "met" if ratio >= least else "missed"]
                    )
                if not timings:
                    rows.append([case, "", "", other, show(least), "", "not measured"])
        return ["## Targets", table(["case", "dtype", "mode", "against", "target", "found", "result"], rows)]

    def listing(self, kind):
        """The problems of one kind, with those that have the same text together."""
        places = {}
        for found in self.problems(kind):
            places.setdefault(quoted(found.text), []).append(found.where)
        blocks = [f"## {kind}"] if places else []
        for text, wheres in places.items():
            blocks += [", ".join(f"`{where}`" for where in wheres), text]
        return blocks

    def write(self):
        now, machine = datetime.datetime.now(datetime.UTC), self.machine
        facts = [f"Run: {now:%Y-%m-%d %H:%M} UTC, for {time.monotonic() - self.start:.0f} s"]
        if machine:
            facts += [
                f"Hardware: {machine.hardware}",
                f"Versions: {', '.join(f'{name} {version}' for name, version in machine.versions.items())}",
                f"Copy bandwidth: {machine.bandwidth / 1e9:.0f} GB/s, read plus written",
            ]
        facts += [f"{part}: {text}" for part, text in self.all(Summary)]
        blocks = ["# GPU check", f"**{self.verdict()}**", "\n".join(f"- {fact}" for fact in facts)]
        blocks += (
            self.listing(FAILED) + (self.targets() if machine and not machine.toy else []) + self.races()
        )
        blocks += self.listing(PEER_FAILED) + self.listing(NOT_RUN)
        self.path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
