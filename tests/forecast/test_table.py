import json
from pathlib import Path

import pytest

from moe_lightning import cli
from moe_lightning.errors import UserError
from moe_lightning.forecast.table import families_of, read_table
from tests.forecast.laws import DENSE, MOE, ladder, table

HEADER = "family,active_parameters,tokens,val_loss\n"


def read(tmp_path, text):
    (tmp_path / "runs.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_table(tmp_path / "runs.csv")


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "moe,160192,2048000,1.316\n",
        "\ufeffMy runs,,,\r\n\r\nFamily, Active parameters, Tokens, Val loss,\r\n"
        "moe, 160192, 2.048e6, 1.316,\r\n,,,\r\n",
        "sep=;\nfamily;active_parameters;tokens;val_loss\nmoe;160.192;2,048E+06;1,316\n",
        HEADER + 'moe,"160,192","2,048,000","1,316"\n# a remark\n' + HEADER,
        "val_loss\tseed\ttokens\tfamily\tactive_parameters\n1.316\t0\t2\u202f048\u202f000\tmoe\t160.192k",
        HEADER + 'moe,160192,"2,048.0k",1.316\nTotal,160192,2048000,131.6\n',
        ",family,active_parameters,tokens,val_loss\n0,moe,160192.0,2.048M,1.316\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    (row,) = read(tmp_path, text)
    assert row[1:] == ("moe", pytest.approx(160192), 2048000, None, 1.316)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("family,params,tokens,val_loss\n", "no column named active_parameters"),
        (HEADER, "no runs"),
        (HEADER + "moe,1.3,2048000,1.3\n", "line 2: active_parameters is '1.3'"),
        (HEADER + 'moe,160192,"1,400B",1.3\n', "tokens is '1,400B'. .* without a comma"),
        (HEADER + 'moe,"2,048M",2048000,1.3\n', "active_parameters is '2,048M'"),
        (HEADER + "moe,160192,-5000,1.3\n", "tokens is '-5000'"),
        (HEADER + "moe,160192,2048000,1,3\n", "line 2: 5 cell"),
        (HEADER + "moe,160192,2048000,1316\n", "val_loss is '1316'"),
        (HEADER + ",160192,2048000,1.3\n", "family must be a name"),
        (HEADER.strip() + ",tokens\n", "two columns are named tokens"),
        (HEADER.encode("utf-16"), "UTF-8"),
        (HEADER + "moe,160192,2048000,1.3\n" * 5001, "more than 5,000 runs"),
    ],
    ids=range(12),
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


def test_a_studys_tuning_runs_are_left_out(tmp_path):
    rows = read(tmp_path, f"role,{HEADER}tuning,moe,1e5,1e6,3.5\nreported,'2024,1e5,1e6,1.5\n")
    assert [(row.family, row.val_loss) for row in rows] == [("2024", 1.5)]


def test_a_row_that_is_listed_twice_is_one_run_and_another_seed_is_not(tmp_path):
    (family,) = families_of(read(tmp_path, f"{HEADER}moe,1e5,1e6,3.5\nmoe,1e5,1e6,3.6\nmoe,1e5,1e6,3.5\n"))
    assert [run.val_loss for run in family.runs] == [3.5, 3.6]


def test_the_verb_predicts_plans_and_keeps_names_as_text(tmp_path, capsys):
    name = "=<script>$^$"
    runs = table({f"'{name}": ladder(MOE), "Dense": ladder(DENSE), "few": ladder(DENSE)[:4]})
    (tmp_path / "runs.csv").write_text(runs + "dense,,,\n")
    (tmp_path / "planned.csv").write_text(f"family,active_parameters,tokens\ndense,2e5,5e6\n{name},1e7,1e9\n")
    flags = [f"--table={tmp_path}/runs.csv", f"--predict={tmp_path}/planned.csv", f"--run_dir={tmp_path}"]
    cli.run(["forecast", *flags, "--budget=4e12", "--json"])
    found = json.loads(capsys.readouterr().out)

    near, far = found["predictions"]
    assert near["val_loss"] == pytest.approx(DENSE.loss(2e5, 5e6), rel=0.015)
    assert far["interval"][0] < MOE.loss(1e7, 1e9) < far["interval"][1]
    assert found["baseline"] == "Dense" and found["lowest"] == name
    assert found["families"][name]["backtest"]["worst_error"] < 0.01
    assert found["families"]["few"]["law"] is None and found["winner"] == name
    said = " ".join(found["caveats"])
    assert "Left out 1 run" in said and "few has no law" in said and "has been checked: row 2." in said
    assert "under 1M parameters" in said
    page = (tmp_path / "forecast.html").read_text()
    assert "<script>" not in page and "=&lt;script&gt;" in page
    assert page.count('src="data:image/png') == page.count("src=") == 3
    assert page.index("expect a loss of") < page.index("<table")
    for term in ("family", "leverage", "reach", "scatter", "FLOPs"):
        assert f"<dt>{term}:</dt>" in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budget=10h"], "add --flops_per_second"),
        (["--budget=1e12", "--max_parameters=1M"], "Add a column total_parameters"),
        (["--max_parameters=1M"], "Give a --budget"),
        (["--baseline=other"], "one of the table's families: dense"),
        (["--verify"], "unrecognized"),
    ],
)
def test_a_flag_acts_or_is_refused(tmp_path, flags, message):
    (tmp_path / "runs.csv").write_text(table({"dense": ladder(DENSE)}))
    with pytest.raises(UserError, match=message):
        cli.run(["forecast", f"--table={tmp_path}/runs.csv", *flags])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_reported_with_the_path(tmp_path):
    (tmp_path / "runs.csv").write_text(table({"dense": ladder(DENSE)}))
    (tmp_path / ".forecast.json.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left") as raised:
        cli.run(["forecast", f"--table={tmp_path}/runs.csv", f"--run_dir={tmp_path}"])
    assert str(tmp_path / "forecast.json") in str(raised.value)
