"""The lm recipe: its model, its text, and the demo grid with the example notebook."""

import json
import math
import shutil
from collections import Counter

import nbformat
import pytest
import torch
import yaml
from allocations import allocations
from in_process import orch
from nbclient import NotebookClient
from support import REPOSITORY, train

import orchestrator
from orchestrator import OrchError
from orchestrator.experiment.media import list_media
from orchestrator.recipes.lm.corpus import Corpus
from orchestrator.recipes.lm.model import Transformer, rotate
from orchestrator.recipes.lm.options import Shape
from orchestrator.recipes.lm.text import Windows

BRIEF = ["optim.epochs=1", "optim.updates_per_epoch=2", "solver.sample_bytes=2", "num_threads=1"]


def unigram_entropy(text):
    shares = [count / len(text) for count in Counter(text).values()]
    return -sum(share * math.log(share) for share in shares)


def test_my_grid_beats_the_unigram_entropy_even_with_its_smallest_and_slowest_xp(builtin):
    [record] = json.loads(orch("grid", "my_grid", "0", "--json").stdout)
    assert record["overrides"] == ["optim.lr=0.003", "model.layers=1"]
    assert record["state"] == "completed"
    corpus = Corpus.python_reference()
    size = len(corpus) // 20
    held_out = corpus.read(len(corpus) - size, size)
    assert record["metrics"]["valid"]["loss"] < unigram_entropy(held_out) - 0.5

    solver = orchestrator.get_solver_from_sig(record["sig"])
    best = min(entry["valid"]["loss"] for entry in solver.history)
    assert solver.valid()["loss"] == pytest.approx(best, rel=1e-4)
    sample = solver.sample("The ", 20, temperature=0)
    assert sample.startswith("The ")
    assert len(sample) == 24


def copy_the_demo_with_short_defaults(sandbox):
    for folder in ("config", "grids"):
        shutil.copytree(REPOSITORY / folder, sandbox.root / folder)
    sandbox.write("pyproject.toml", "[tool.orch]\n")
    config = yaml.safe_load((sandbox.root / "config/config.yaml").read_text())
    config["num_threads"] = 1
    config["optim"] |= {"epochs": 2, "updates_per_epoch": 2}
    config["dataset"] |= {"batch_size": 4, "num_samples": 8}
    config["generate"]["every"] = 0
    sandbox.write("config/config.yaml", yaml.safe_dump(config, sort_keys=False))


def test_the_example_notebook_samples_the_best_of_my_grid(builtin, monkeypatch):
    copy_the_demo_with_short_defaults(builtin)
    # A job would import torch for each, so the notebook finds them trained.
    for status in orchestrator.run_grid("my_grid", dry_run=True, silent=True):
        train(*status.overrides)

    monkeypatch.setenv("IPYTHONDIR", str(builtin.root.parent / "ipython"))
    notebook = nbformat.read(REPOSITORY / "examples/query_to_sample.ipynb", as_version=4)
    NotebookClient(notebook, startup_timeout=300).execute(cwd=builtin.root)
    *shown, best, printed = (
        cell.outputs[-1] for cell in notebook.cells if cell.cell_type == "code"
    )
    assert all({"text/html", "image/png"} & set(output.data) for output in shown)
    lowest = min(orchestrator.status(), key=lambda xp: xp.heartbeat.best["value"])
    assert f">{lowest.sig}<" in best.data["text/html"]
    assert printed.text.startswith("The class ")
    assert len(printed.text) > 100


def test_attention_is_causal_and_heads_are_grouped():
    model, tokens = Transformer(Shape(heads=4, kv_heads=2)), torch.arange(20)[None]
    changed = tokens.clone()
    changed[0, 10] = 99
    difference = (model(tokens) - model(changed)).abs().amax(-1)[0]
    assert difference[:10].max() == 0
    assert difference[10:].min() > 0
    assert (
        model.blocks[0].attention.key.out_features * 2
        == model.blocks[0].attention.query.out_features
    )


def test_rotary_scores_depend_on_distance_alone():
    query, key = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))

    def score(at_query, at_key):
        angles = [position * torch.tensor([1, 0.3, 0.1, 0.01]) for position in (at_query, at_key)]
        return float(
            rotate(query, angles[0].cos(), angles[0].sin())
            @ rotate(key, angles[1].cos(), angles[1].sin())
        )

    assert score(5, 2) == pytest.approx(score(13, 10), abs=1e-5)
    assert score(5, 2) != pytest.approx(score(5, 4), abs=1e-2)


def test_files_are_read_end_to_end_as_people_save_them(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafé\r\n".encode())
    (tmp_path / "b.txt").write_bytes(b"")
    (tmp_path / "c.txt").write_bytes(b"\n\nsecond")
    (tmp_path / ".DS_Store").write_bytes(b"\0\0")
    for source in (tmp_path, tmp_path / "*.txt"):
        windows = Windows(Corpus.of_files([source], "key"), context=7)
        assert [bytes(windows[i].tolist()) for i in range(len(windows))] == [
            "café\r\n\n".encode(),
            b"\n\nsecond",
        ]
    (tmp_path / "wide.txt").write_text("hello", encoding="utf-16")
    with pytest.raises(OrchError, match=r"wide\.txt is UTF-16"):
        Corpus.of_files([tmp_path], "key")
    with pytest.raises(OrchError, match=r"Did you mean 'wide\.txt'"):
        Corpus.of_files([tmp_path / "wid.txt"], "key")


def test_a_large_file_is_not_loaded_whole(tmp_path):
    def read_last_window(path):
        windows = Windows(Corpus.of_files([path], "key"), context=64)
        assert len(windows[len(windows) - 1]) == 65

    paths = [tmp_path / "first.txt", tmp_path / "second.txt"]
    for path in paths:
        with open(path, "wb") as file:
            file.write(b"text " * 300)
            file.truncate(1 << 32)
    assert allocations(read_last_window, *paths).peak < 1 << 20


def test_it_trains_on_the_users_text_where_the_profile_says_it_is(builtin, monkeypatch, tmp_path):
    builtin.write("here/book.txt", "ab" * 2000)
    builtin.write("../user-config/orch/clusters.toml", '[site]\npaths = {"/datasets" = "here"}')
    monkeypatch.setenv("ORCH_CLUSTER", "site")
    status = orchestrator.run([*BRIEF, "datasource.train=/datasets/book.txt"])
    assert status.state == "completed"
    [sample] = list_media(status.folder)
    assert (sample.kind, sample.stage, sample.key, sample.step) == ("text", "generate", "sample", 2)
    assert sample.path.read_bytes().startswith(b"The ")
    assert status.xp.frozen_config()["datasource"]["train"] == "/datasets/book.txt"
    assert set(orchestrator.get_solver_from_xp(status).datasets["train"][0].tolist()) == set(b"ab")

    builtin.write("short.txt", "too short")
    assert (
        "Give more text"
        in orchestrator.run([*BRIEF, "datasource.train=short.txt"]).exit_record.message
    )
