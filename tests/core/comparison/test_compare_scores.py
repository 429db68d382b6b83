import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import pcp_core as pcp
from tests.commands import run_cli

pytestmark = pytest.mark.usefixtures("working_directory")
CLEAN = """arm,seed,psnr,accuracy
zero,0,30.976,0.912
zero,1,30.951,0.905
zero,2,31.002,0.921
néw,0,31.276,0.915
néw,1,31.259,0.901
néw,2,31.298,0.933
"""


def compare_text(text, **options):
    Path("scores.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return pcp.compare_scores("scores.csv", **options)


def test_verdicts_match_scipy():
    verdict = compare_text(CLEAN).verdicts[1]
    test = stats.ttest_rel([31.276, 31.259, 31.298], [30.976, 30.951, 31.002])
    assert (verdict.low, verdict.high) == pytest.approx(tuple(test.confidence_interval(0.975)))
    assert (verdict.padding, verdict.verdict) == ("néw", "better")
    assert compare_text(CLEAN, lower="PSNR").verdicts[1].verdict == "worse"
    result = compare_text(CLEAN, baseline="néw", primary="accuracy")
    assert [v.verdict for v in result.verdicts] == [None, "not distinguishable", None, "worse"]


SPREADSHEET_VARIANTS = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN).replace("905", "9050"),
    "tabs": CLEAN.replace(",", "\t"),
    "empty rows and columns": CLEAN.replace("\n", ",,\n,,,,,\n\n"),
    "title": "sep=,\nResults by arm and seed\n\n" + CLEAN.replace("arm,seed", "Arm , SEED"),
    "percent": re.sub(r"0\.(\d\d)(\d)\n", r"\1.\2 %\n", CLEAN),
    "exponents": re.sub(r"0\.(\d)(\d\d)\n", r"\1.\2E-01\n", CLEAN),
    "pandas": "," + re.sub(r"\n(\w+,\d)", r"\n7,\1.0", CLEAN),
    "repeated header": CLEAN.replace("néw,0", "arm,seed,psnr,accuracy\nnéw,0"),
    "text column": CLEAN.replace("\n", ',"ok, run 2"\n').replace('"ok, run 2"', "notes", 1),
}


@pytest.mark.parametrize("name", SPREADSHEET_VARIANTS)
def test_spreadsheet_variants_equal_clean_file(name):
    assert compare_text(SPREADSHEET_VARIANTS[name]).verdicts == compare_text(CLEAN).verdicts


@pytest.mark.parametrize("cell", ["", "NaN", "#N/A", "-"])
def test_missing_cell_drops_one_pair_and_is_noted(cell):
    result = compare_text(CLEAN.replace("30.951", cell))
    assert [verdict.pairs for verdict in result.verdicts] == [None, 2, None, 3]
    assert result.notes == ["'psnr' is missing for (zero, seed 1)."]


def test_grouped_digits_follow_the_decimal_mark():
    text = "arm;seed;loss\na;0;1.234\na;1;987\nb;0;1.100\nb;1;{}"
    assert compare_text(text.format("1.000,5")).verdicts[0].mean == 1110.5
    with pytest.raises(pcp.PcpError, match=r"ambiguous in '1\.234'.*line 2"):
        compare_text(text.format(5))
    assert compare_text(text.format(5), decimal=".").scores[0].value == 1.234


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, "higher") for name in ("PSNR (dB)", "Top-1 accuracy %", "val/mIoU", "speed ↑")],
        *[(name, "lower") for name in ("val_loss", "rollout_rmse", "cross entropy", "dice ↓")],
        *[(name, None) for name in ("dice_loss", "neg_mse", "-loss", "1-ssim", "psnr_std", "lr")],
    ],
)
def test_direction_is_standard_or_asked_for(name, expected):
    text = CLEAN.replace("psnr", name)
    if expected is None:
        with pytest.raises(pcp.PcpError, match=f"better for '{name}'. Pass --higher"):
            compare_text(text)
        assert compare_text(text, ignore=[name]).directions == {"accuracy": "higher"}
    else:
        assert compare_text(text).directions[name] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("arm,seed,psnr\n", "has no scores"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("accuracy", "PSNR"), "two columns named 'psnr'"),
        (CLEAN.replace("zero,1", "zero,0"), "line 3: 'zero' has the seed 0 twice"),
        (CLEAN.replace("zero,1", "Zero,1"), "line 3: 'Zero' was 'zero'"),
        (CLEAN.replace("zero,1", ",1"), "line 3: the column arm is empty"),
        (CLEAN.replace("zero,1", '"zero,1'), "line 3: a quote is not closed"),
        (CLEAN + "zero,mean,31,0.9", "line 8: the seed of 'zero' is 'mean'"),
        (CLEAN.replace("30.951", "30,951"), "line 3: .* column without a name"),
        (CLEAN.replace("30.951", "inf"), "line 3: psnr is 'inf'"),
        (CLEAN.replace("0.905", "90.5%"), "line 3: .* percent sign"),
        (CLEAN.replace("néw,", "néw,1"), "'néw' has no score for a seed of the baseline"),
        (CLEAN.partition("néw")[0], "only the arm 'zero'"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(text, message):
    with pytest.raises(pcp.PcpError, match=message):
        compare_text(text)


@pytest.mark.parametrize("exponent", [-12, -7, -4, 0, 4, 9])
def test_tables_resolve_scores_of_any_magnitude(exponent):
    values = np.random.default_rng(0).normal(1, 0.02, (3, 4)) * [[1], [1], [0.01]] * 10.0**exponent
    rows = [f"s{arm},{seed},{value}" for (arm, seed), value in np.ndenumerate(values)]
    result = compare_text("\n".join(["arm,seed,rmse", *rows]), out=".")
    lines = [line for line in Path("results.md").read_text().splitlines() if line[:3] == "| s"]
    for line, verdict in zip(lines, result.verdicts, strict=True):
        mean, deviation = line.split(" | ")[2:4]
        assert float(mean) == pytest.approx(verdict.mean, abs=verdict.deviation / 10)
        assert float(deviation) == pytest.approx(verdict.deviation, rel=0.05, abs=0)
        assert len(mean) <= 10


def test_command_writes_tables_without_replacing_files():
    Path("results.csv").write_text(CLEAN, "utf-8")
    output = run_cli("compare-scores", "results.csv", "--out", "tables", "--json").stdout
    assert json.loads(output) == json.loads(Path("tables/results.json").read_bytes())
    assert "exists" in run_cli("compare-scores", "results.csv", "--out", "tables").stderr
    result = run_cli("compare-scores", "results.csv", "--out", ".", "--overwrite")
    assert "would replace" in result.stderr
    assert Path("results.csv").read_text("utf-8") == CLEAN


def test_command_does_not_import_torch():
    Path("scores.csv").write_text(CLEAN, "utf-8")
    code = "import sys; sys.modules['torch'] = None; from pcp_core.cli import main; main()"
    command = [sys.executable, "-c", code, "compare-scores", "scores.csv"]
    assert b"power of 80%" in subprocess.run(command, capture_output=True, check=True).stdout
