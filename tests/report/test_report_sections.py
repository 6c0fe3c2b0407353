"""The sections below the verdict, and the page as a whole."""

import base64
import hashlib

import pytest
from pages import MARKUP, Page, append, make_full_run, make_run
from support import mean_loss, mlp, regression, sgd

from halfstep.engine.autotune import precision_trial, timing
from halfstep.report.analysis import legacy_events


def test_the_trials_table_has_the_figures_of_a_real_trial(tmp_path, monkeypatch):
    gflops = {"fp32": 10, "bf16": 30, "fp16": 20}
    errors = {"bf16": 0.012, "fp16": 0.4}
    seconds = {"fp32": 0.2, "bf16": 0.1}
    monkeypatch.setattr(precision_trial, "candidates", lambda *_, **__: list(gflops))
    monkeypatch.setattr(precision_trial, "matmul_gflops", lambda *_, **__: gflops)
    monkeypatch.setattr(
        precision_trial, "gradient_errors", lambda *_, **__: (errors, 0.05, None, [])
    )
    monkeypatch.setattr(timing.Stopwatch, "time", lambda *_, **__: (seconds, False))
    with sgd(mlp(), mean_loss, "auto", run_dir=tmp_path / "run") as stepper:
        stepper.step(regression())

    monkeypatch.setattr(legacy_events, "_trial_details", lambda _: pytest.fail("parsed a message"))
    page = Page.of(tmp_path / "run")
    assert "It ran in bf16, which measured 2.00 times as fast as fp32." in page.verdict
    times = "\N{MULTIPLICATION SIGN}"
    assert page.section("precision").rows() == [
        ["fp32", "slower", "200 ms", f"1.00{times}", "", "10 GFLOP/s"],
        ["bf16", "chosen", "100 ms", f"2.00{times}", "1.20% of 5% allowed", "30 GFLOP/s"],
        ["fp16", "disagrees", "", "", "40.00% of 5% allowed", "20 GFLOP/s"],
    ]


@pytest.mark.parametrize(
    "damage", [None, "text", 7, [1], {"fp32": "text", "bf16": [], "fp16": None, "tf32": 10**400}]
)
def test_a_damaged_detail_of_the_trial_leaves_the_rest_of_the_report(tmp_path, damage):
    details = {
        "precision": "bf16",
        "gflops": {"fp32": 10, "bf16": 30, "fp16": 20},
        "seconds": {"fp32": 0.2, "bf16": 0.0},
        "gradient_errors": {"bf16": 0.012},
        "rejected": {"fp16": "not_finite"},
        "tolerance": 0.05,
    }
    for name in details:
        run = make_run(tmp_path / name, steps=2)
        event = {"step": 0, "kind": "trial", "message": "A trial."} | details | {name: damage}
        append(run / "events.jsonl", event)
        section = Page.of(run).section("precision")
        assert "A trial." in section.text
        assert [row[0] for row in section.rows()][:2] == ["fp32", "bf16"]


def test_a_pinned_module_is_listed_and_the_term_is_explained(tmp_path):
    run = make_run(tmp_path / "run")
    pin = {"step": 50, "kind": "precision", "message": "exp overflows.", "module": "encoder.norm"}
    append(run / "events.jsonl", pin)
    page = Page.of(run)
    assert "encoder.norm, now pinned to fp32: that part runs in fp32" in page.verdict
    assert page.section("precision").rows() == [["encoder.norm", "step 50", "exp overflows."]]


def test_errors_in_transcripts_are_marked_and_undone_steps_are_not_shown(tmp_path):
    run = make_run(tmp_path / "run", wers=(20,))
    words = [["one", "one"], ["two", "too"], ["three", None], [None, "four"]]
    append(run / "samples/step-00000100/transcripts.json", [{"id": "a", "alignment": words}])
    append(run / "samples/step-00000200/transcripts.json", [{"id": "b", "alignment": words}])
    [utterance] = Page.of(run).select("div.utterance")
    assert utterance.text == "a 3 errors in 3 words one twotoo three four"
    # With white space inside, an element would not get its dash from the style sheet.
    assert [word.source_text for word in utterance.select("del")] == ["two", "three", ""]
    assert [word.source_text for word in utterance.select("ins")] == ["too", "", "four"]


def test_a_flawless_validation_does_not_show_an_earlier_ones_errors(tmp_path):
    run = make_run(tmp_path / "run", wers=(20, 0))
    append(run / "samples/step-00000050/transcripts.json", [{"id": "a", "alignment": [["a", "b"]]}])
    append(run / "samples/step-00000100/transcripts.json", [])
    page = Page.of(run)
    assert page.texts("h1") == ["The model gets every validation word right."]
    assert "At step 100, no validation utterance had an error." in page.texts("p")


def test_samples_are_inside_the_page_unless_they_are_too_large(tmp_path):
    run = make_run(tmp_path / "run")
    for number in range(10, 101, 10):
        folder = run / f"samples/step-{number:08d}"
        folder.mkdir(parents=True)
        (folder / "attention.png").write_bytes(b"%d" % number)
    (folder / "speech.wav").write_bytes(b"RIFF")
    (folder / "long.wav").write_bytes(bytes(5 * 2**20))
    page = Page.of(run)
    pictures = [base64.b64decode(url.split(",")[1]) for url in page.values("img", "src")]
    assert pictures == [b"100", b"10", b"50"]
    assert page.values("audio", "src") == ["data:audio/wav;base64,UklGRg=="]
    assert "in samples/step-00000100: long.wav." in page.section("samples").text


def test_settings_show_any_flag_that_is_set_whichever_others_are_stored(tmp_path):
    own = {"data": ["a", "b"], "seed": 0, "teacher_weight": 0.5, "distil": True, "heads": {"a": 1}}
    of_other_recipes = {"lora": False, "lexicon": None, "upsampling": []}
    runs = [make_run(tmp_path / name, steps=2) for name in ("own", "all")]
    append(runs[0] / "config.json", {"recipe": "mine:recipe", "options": own})
    append(runs[1] / "config.json", {"recipe": "mine:recipe", "options": of_other_recipes | own})
    for run in runs:
        assert Page.of(run).select("dl.pairs")[0].texts("div") == [
            "recipe mine:recipe",
            "data a b",
            "--seed 0",
            "--teacher-weight 0.5",
            "--distil yes",
            "--heads a: 1",
        ]
    assert "Their settings, versions and hardware are the same." in Page.of(*runs).texts("p")


@pytest.mark.parametrize("run_names", ["a", "ab"])
def test_users_text_stays_text(tmp_path, run_names):
    plain = Page.of(*(make_full_run(tmp_path / "plain" / name, "PLAIN") for name in run_names))
    markup = Page.of(*(make_full_run(tmp_path / "markup" / name, MARKUP) for name in run_names))

    def structure(page):
        return [(element.name, list(element.attributes)) for element in page.descendants]

    assert structure(markup) == structure(plain)
    occurrences = plain.texts("main")[0].count("PLAIN")
    assert occurrences > 5
    assert markup.texts("main")[0].count(MARKUP) == occurrences


def test_text_that_is_not_valid_unicode_is_still_shown(tmp_path):
    assert "caf?\ufffd語" in Page.of(make_full_run(tmp_path / "run", "caf\udce9\0語")).verdict


def test_the_security_policy_allows_the_pages_own_script_by_its_hash(tmp_path):
    page = Page.of(make_run(tmp_path / "run"))
    [script] = page.select("script")
    digest = base64.b64encode(hashlib.sha256(script.source_text.encode()).digest()).decode()
    [policy] = [meta.attributes for meta in page.select("meta") if "http-equiv" in meta.attributes]
    directives = [directive.strip() for directive in policy["content"].split(";")]
    assert "default-src 'none'" in directives
    assert f"script-src 'sha256-{digest}'" in directives


def test_a_long_run_with_many_events_gives_a_small_page(tmp_path):
    run = make_run(tmp_path / "run", steps=50_000)
    overflow = {"kind": "overflow", "message": "It overflowed."}
    append(run / "events.jsonl", *({"step": step} | overflow for step in range(1, 50_000, 5)))
    assert "overflowed 10,000 times" in Page.of(run).verdict
    assert (tmp_path / "page.html").stat().st_size < 100_000
