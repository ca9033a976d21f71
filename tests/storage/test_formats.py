import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from robench.errors import InputError
from robench.nn import weights
from robench.specs.base import read_toml
from robench.specs.card import read_card
from robench.specs.manifest import Manifest
from robench.storage import files, formats, records
from tests.support import ROOT

RELEASED = ROOT / "tests/released"
UPGRADES = [lambda old: {"steps": old["count"]}, lambda old: {"steps": [old["steps"]]}]


@pytest.mark.parametrize(
    "content",
    [
        {"count": 7},
        {"format_version": 1, "count": 7},
        {"format_version": "2", "steps": 7},
        {"format_version": 3, "steps": [7]},
    ],
)
def test_each_version_takes_just_the_upgrades_after_it(content):
    before = dict(content)
    assert formats.upgraded(content, UPGRADES, "file") == {"format_version": 3, "steps": [7]} and content == before


@pytest.mark.parametrize("version", [0, 4, 1.5, True, "new", None, [1]])
def test_an_unknown_version_is_refused(version):
    with pytest.raises(InputError, match=r"file: format version .* reads up to 3"):
        formats.upgraded({"format_version": version}, UPGRADES, "file")


def test_a_run_of_version_1_is_upgraded_and_stored_as_the_newest():
    newest = len(Manifest.upgrades) + 1
    assert json.loads((RELEASED / "run/run.json").read_text())["format_version"] == 1
    run = records.load(Path(shutil.copytree(RELEASED / "run", "run")))
    assert run.manifest.format_version == newest == Manifest.model_fields["format_version"].default
    assert [record.deterministic for record in run.manifest.agents] == [True, True]
    assert records.load_manifest(RELEASED / "poison-run").agents[0].deterministic is False
    records.save(run)
    assert json.loads(Path("run/run.json").read_text())["format_version"] == newest
    assert records.load_manifest(Path("run")) == run.manifest


def test_files_of_a_later_release_are_refused():
    Path("run.json").write_text('{"format_version": 99}')
    Path("agent.toml").write_text("format_version = 99")
    save_file({"a": torch.ones(1)}, "tensors", {"format_version": "99"})
    for read, path in (records.load_manifest, Path()), (read_card, Path()), (weights.load, Path("tensors")):
        with pytest.raises(InputError, match="upgrade robench"):
            read(path)


def test_no_changed_byte_of_a_tensor_file_goes_unnoticed():
    tensors = {"wé": torch.arange(6.0).reshape(2, 3), "steps": torch.tensor(5), "none": torch.zeros(0)}
    weights.save(path := Path("tensors"), tensors)
    torch.testing.assert_close(load_file(path), tensors)
    whole, refused = path.read_bytes(), 0
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        try:
            torch.testing.assert_close(weights.load(path, require_checksum=True), tensors, rtol=0, atol=0)
        except InputError:
            refused += 1
    assert refused >= len(whole) - len("format_version")  # without that key, the version is 1


def test_equal_tensors_make_equal_files():
    for name in range(12):
        weights.save(Path("files", str(name)), {"a": torch.ones(2)})
    assert len({path.read_bytes() for path in Path("files").iterdir()}) == 1


def test_a_file_without_a_checksum_opens_unless_one_is_required():
    save_file({"a": torch.ones(1)}, "tensors")
    assert weights.load(Path("tensors")) == {"a": torch.ones(1)}
    with pytest.raises(InputError, match="checksum"):
        weights.load(Path("tensors"), require_checksum=True)


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_toml, "a = 1\nb =\xa02\n", r"line 2.*'b =\\xa02'"),
        (read_toml, "a = 1\nb = [1,\n", r"'b = \[1,'"),
        (read_toml, "a = " + "[" * 5000, "nested too deeply"),
        (files.read_json, "[" * 100_000, "not valid JSON"),
    ],
    ids=["no-break space", "cut off", "deep TOML", "deep JSON"],
)
def test_a_file_that_does_not_parse_is_refused_with_its_cause(read, text, cause):
    files.write(Path("file"), text)
    with pytest.raises(InputError, match=cause):
        read(Path("file"))
