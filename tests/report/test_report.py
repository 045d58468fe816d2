import csv
import json
import shutil
from html.parser import HTMLParser
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from training_helpers import LAVA_TASK, capture_input_error, read_json, train

from tire_torchrl.cli import main
from tire_torchrl.recipes.ppo import PPOConfig
from tire_torchrl.report import statistics
from tire_torchrl.report.comparison import Comparison
from tire_torchrl.report.records import load_records
from tire_torchrl.report.tables import build_paper_table


def write_run(name, curve, seed=1, steps=400, columns=None, **config):
    """Write a run whose success rate at steps 100, 200, ... is `curve`. `columns` adds or replaces metrics."""
    path = Path("runs", name)
    path.mkdir(parents=True)
    header = {"format_version": 1, "recipe": "ppo", "id": name, "task": "A", "reward": "tire"}
    (path / "config.json").write_text(json.dumps(header | {"seed": seed, "steps": steps} | config))
    rows = [{"step": 100 * i, "seconds": i, "episodes": 200, "success_rate": y} for i, y in enumerate(curve, 1)]
    rows = [row | {name: values[i] for name, values in (columns or {}).items()} for i, row in enumerate(rows)]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    solved = rows[-1]["step"] if "stop_at_success" in config else None
    (path / "summary.json").write_text(json.dumps(rows[-1] | {"steps": rows[-1]["step"], "solved_at_step": solved}))
    return path


def read_table(name, out="out"):
    with Path(out, "report-files", f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_estimates_small_samples_match_manual_values():
    tasks = [np.array([0.0, 1, 2, 100]), np.array([3.0, 4, 5, 6])]
    assert statistics.estimate_interquartile_mean(tasks).value == (2 + 3 + 4 + 5) / 4
    # 1 ties with 1; 2 beats it; 3 beats it and ties with 3: 3 of 6. On the other task, every run wins.
    scores, baseline_scores = [np.array([1.0, 2, 3]), np.array([5.0, 6])], [np.array([1.0, 3]), np.array([0.0, 0])]
    assert statistics.estimate_probability_of_improvement(scores, baseline_scores).value == (3 / 6 + 1) / 2
    assert str(statistics.estimate_mean(np.array([0.5]))) == "0.5"


def test_intervals_small_samples_match_exhaustive_bootstrap():
    a, b = np.array([0.1, 0.5, 0.6, 0.9]), np.array([0.0, 0.3, 0.8])
    pairs = list(product(product(a, repeat=4), product(b, repeat=3)))
    cases = [
        (statistics.estimate_mean(a), [sum(x) / 4 for x, _ in pairs]),
        (statistics.estimate_interquartile_mean([a, b]), [sum(sorted(x + y)[1:-1]) / 5 for x, y in pairs]),
        (
            statistics.estimate_probability_of_improvement([a], [b]),
            [sum(p > q for p in x for q in y) / 12 for x, y in pairs],
        ),
    ]
    for estimate, resampled in cases:
        assert np.percentile(resampled, 1.5) <= estimate.low <= np.percentile(resampled, 3.5)
        assert np.percentile(resampled, 96.5) <= estimate.high <= np.percentile(resampled, 98.5)


def test_results_threshold_never_reached_counts_as_slowest():
    for seed, curve in enumerate([[0, 1, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0.4]]):
        write_run(f"tire{seed}", curve, seed)
        write_run(f"none{seed}", [0, 0, 0, 0.4 * seed], seed, reward="none")
    main("report runs --out out --threshold 0.5".split())
    none, tire = read_table("results")
    assert (tire["steps to 0.5"], tire["steps to 0.5 high"], tire["runs that reach 0.5"]) == ("400", "inf", "2")
    assert (none["steps to 0.5"], none["seconds to 0.5 low"]) == ("inf", "4")
    for cell in ("400 (200 to never)", "never (400 to never)", "0.8 (0.4 to 1)"):
        assert cell in Path("out/report-files/results.md").read_text()
    assert float(read_table("aggregate")[1]["probability of improvement over none"]) == pytest.approx(7.5 / 9)
    main("report out/report-files/runs.jsonl --out again --threshold 0.5".split())
    assert Path("again/report.html").read_text() == Path("out/report.html").read_text()


def load_groups():
    return Comparison(load_records([Path("runs")])[0], None).groups


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ([0] * 10 + [1] * 10, 0.5),
        ([None] + [0] * 9 + [1] * 10, 9.5 / 18),
        ([None] * 15 + [1] * 5, np.nan),
        ([1] * 5 + [None] * 10 + [1] * 5, np.nan),
    ],
)
def test_training_mean_unmeasured_steps_are_not_filled(curve, expected):
    write_run("a", curve, steps=2000)
    assert load_groups()[0].compute_training_means("success_rate")[0] == pytest.approx(expected, nan_ok=True)


def test_curves_stop_where_a_run_has_no_value():
    write_run("a", [None, 0.2, 0.3, None, 0.5, 0.6], steps=900, stop_at_success=0.6)
    write_run("b", [0.1, 0.2, 0.3, 0.4, 0.5, 0.5, 0.5, 0.6], seed=2, steps=900, stop_at_success=0.6)
    points, values = load_groups()[0].interpolate_curves("success_rate")
    assert (points[0], points[-1]) == (200, 600)
    assert np.array_equal(np.isnan(values[0]), (points > 300) & (points < 500))


@pytest.mark.parametrize(
    ("curve", "frozen_episodes", "expected_steps", "expected_final"),
    [
        ([0.1, None, None, 1], [32, None, None, 200], [100, 400], 1),
        ([0.1, None, 1, None], [32, 0, 200, None], [100, 200, 300, 400], np.nan),
        ([0.1, 0.2, None, 1], [None, None, None, 200], [100, 200, 400], 1),  # a resumed format-1 run
    ],
)
def test_series_frozen_evaluations_omit_rows_between_them(curve, frozen_episodes, expected_steps, expected_final):
    write_run("a", curve, columns={"frozen/episodes": frozen_episodes, "episodes": [200, 200, 0, 0]})
    (run,) = load_groups()[0].runs
    assert run.get_series("success_rate")[0].tolist() == expected_steps
    assert run.get_final_value("success_rate") == pytest.approx(expected_final, nan_ok=True)
    assert run.compute_time_to_threshold("success_rate", 0.95) == 100 * (curve.index(1) + 1)


def test_results_format_1_value_of_one_episode_is_not_reported(capsys):
    write_run("a", [None, 1, 1, 1], columns={"episodes": [0, 1, 1, 1]})
    main("report runs --out out".split())
    (row,) = read_table("results")
    assert (row["final"], row["mean over training"], row["runs that reach 0.95"]) == ("", "", "0")
    assert "No final score" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("episodes", "confirmed", "expected_step"),
    [
        ([100, 25, 50, 100], [None, 0.6, 0.96, 1], 300),
        ([100, 200, 50, 100], [None, None, 0.96, 1], 200),  # resumed from rows without `confirmed/*`
    ],
)
def test_time_to_threshold_reduced_window_uses_confirmed_value(episodes, confirmed, expected_step):
    columns = {"episodes": episodes, "max_episodes": [None, None, 200, 200], "confirmed/success_rate": confirmed}
    write_run("a", [1, 1, 1, 1], columns=columns)
    assert load_groups()[0].runs[0].compute_time_to_threshold("success_rate", 0.95) == expected_step


def test_results_task_without_success_rate_has_no_default_threshold():
    write_run("a", [None] * 4, columns={"return": [30] * 4})
    # Format 1 logged the fraction of episodes that reach reward_threshold.
    write_run("b", [0.57] * 4, columns={"return": [8] * 4}, task="Taxi-v4")
    main("report runs --out out".split())
    assert [(row["score"], row["final"]) for row in read_table("results")] == [("return", "30"), ("return", "8")]
    assert not [name for name in read_table("results")[0] if "0.95" in name]
    write_run("c", [1] * 4, task="C")
    main("report runs --out out".split())
    assert [row["runs that reach 0.95"] for row in read_table("results")] == ["", "", "1"]


def test_results_periodic_evaluation_replaces_actor_score():
    columns = {"evaluation/success_rate": [None, 0.96, None, 0.98], "evaluation/episodes": [None, 25, None, 25]}
    write_run("a", [0.5] * 4, columns=columns)
    main("report runs --out out".split())
    (row,) = read_table("results")
    assert (row["final"], row["steps to 0.95"]) == ("0.98", "200")


def test_paper_table_lists_settings_that_differ_from_preset():
    for name, settings in {
        "faithful": {"preset": "paper", "reward": "rnd"},
        "changed": {"preset": "paper", "reward": "rnd", "entropy": 0.5, "rnd": {"width": 8}},
        "unpublished": {},
    }.items():
        config = PPOConfig(task="Pong", steps=400, label=name, **settings).to_dict()
        write_run(name, [0, 0, 0, 1], **config | {"format_version": 2})
    rows = build_paper_table(Comparison(load_records([Path("runs")])[0], None)).rows
    assert [tuple(row.values())[1:] for row in rows] == [
        ("changed", "entropy", "0.5", "0.001"),
        ("changed", "rnd.width", "8", "512"),
        ("faithful", "no setting differs", "", ""),
    ]


def test_report_different_settings_are_not_averaged(capsys):
    shutil.copytree(write_run("a", [0, 0, 0, 0.2]), "runs/copy of a")
    write_run("unfinished", [1, 1], seed=2)
    write_run("stopped", [0, 0.9], seed=3, reward="count", stop_at_success=0.9)
    write_run("longer", [0, 0, 0, 0, 0.6], steps=500, device="cuda")
    with (write_run("heavier", [0, 0, 0, 0.8], weight=1.0) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5')
    (write_run("broken", [0]) / "config.json").write_text("{")
    main("report runs --out out".split())
    assert {row["method"]: (row["runs"], row["final"]) for row in read_table("results")} == {
        "tire steps=400 weight=0.003": ("1", "0.2"),
        "tire steps=400 weight=1.0": ("1", "0.8"),
        "tire steps=500 weight=0.003": ("1", "0.6"),
        "count": ("1", "0.9"),
    }
    assert [row["method"] for row in read_table("results") if row["runs stopped below 0.95"] == "1"] == ["count"]
    page, printed = Path("out/report.html").read_text(), capsys.readouterr().out
    for note in (
        "statistics: runs/unfinished.",
        "unequal: 400, 500",
        "runs/broken is left out",
        "earlier final score",
        "--device",
    ):
        assert note in page
        assert note in printed


def test_report_markup_in_names_is_escaped():
    name = "=1+1 <script>alert(1)</script> $\\frac{ & 50% | *é* _x_"
    write_run("[a]<b>", [0, 0, 0, 1], label=name, task="<i>$x^")
    main("report runs --out out".split())
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), lambda text: texts.append(text.strip())
    parser.feed(Path("out/report.html").read_text(encoding="utf-8"))
    assert not tags & {"script", "b", "i"}
    assert name in texts
    assert read_table("runs")[0]["method"] == "'" + name
    files = {form: Path(f"out/report-files/runs.{form}").read_text(encoding="utf-8") for form in ("tex", "md")}
    assert r"\$\textbackslash{}frac\{ \& 50\%" in files["tex"]
    assert r"\<script\>alert(1)\</script\> \$\\frac{ \& 50% \| \*é\* \_x\_" in files["md"]


def test_report_evaluated_run_has_curves_bars_and_heat_maps():
    train("run")
    main(f"evaluate --run run --episodes 3 --random True --task {LAVA_TASK},MiniGrid-Empty-5x5-v0".split())
    result = read_json("run/evaluation.json")[LAVA_TASK]
    assert (
        np.sum(result["visits"]) == np.array(result["visits"])[1:-1, 1:-1].sum() == round(3 * result["episode_length"])
    )
    assert result["walls"] == np.pad(np.zeros((3, 3)), 1, constant_values=1).tolist()
    main("report run --out out --metrics coverage".split())
    for kind in ("curves", "evaluation", "visits"):
        assert Path(f"out/report-files/{kind}-{LAVA_TASK}.pdf").read_bytes().startswith(b"%PDF")
    assert Path("out/report.html").read_text().count('src="data:image/png') == 3
    assert float(read_table("results")[0]["unseen levels"]) == pytest.approx(result["success_rate"], abs=1e-3)
    main("ppo --resume run --steps 640".split())
    main("report run --out out".split())
    assert read_table("results")[0]["unseen levels"] == ""  # the evaluation is of an older policy
    assert not list(Path("out/report-files").glob("visits*"))


def test_report_paper_flags_set_labels_size_and_fonts():
    for seed in (1, 2):
        write_run(f"tire{seed}", [0] * 10 * seed + [1] * (40 - 10 * seed), seed, steps=4000)
        write_run(f"none{seed}", [0] * 40, seed, steps=4000, reward="none")
    main(["report", "runs", "--out", "out", "--size", "3.25", "2", "--panels", "step", "--labels", "tire=Ours & co"])
    figure = Path("out/report-files/curves-A.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in figure  # 3.25 inches
    assert b"/FontFile2" in figure
    assert b"/Type3" not in figure
    summary = Path("out/report-files/summary.tex").read_text()
    assert r"{Ours \& co} & 1 & 1.6k {\scriptsize[1.1k, 2.1k]} \\" in summary
    assert r"{No bonus} & 0 & never \\" in summary
    assert read_table("results")[0]["budget"] == "4000"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing holds no run"),
        ("runs/a/metrics.jsonl", "is not the runs.jsonl of a report"),
        ("runs --metrics second", "did you mean 'seconds'"),
        ("runs --labels tyre=Ours", "did you mean 'tire'"),
        ("runs --labels Ours", "write NAME=TEXT"),
        ("runs --size 0 2", "width is 0"),
        ("runs --baseline tyre", "did you mean 'tire'"),
    ],
)
def test_report_invalid_input_raises(capsys, arguments, message):
    write_run("a", [0, 0, 0, 1])
    assert message in capture_input_error(capsys, f"report {arguments} --out out")
    assert not Path("out").exists()


def test_report_unknown_label_among_many_names_lists_them(capsys):
    write_run("a", [0, 1], columns={f"metric_{index}": [0, 0] for index in range(20)})
    error = capture_input_error(capsys, "report runs --labels xyz=Ours --out out")
    assert "unknown --labels name 'xyz'; choose from tire, A, " in error
    assert "metric_19" in error
