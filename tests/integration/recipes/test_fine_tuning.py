"""The sft and dpo recipes: tiny models in the test's own process, and a real one in a grid."""

import json
import math
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from in_process import orch
from kills import recorded
from support import FIXTURES, failure, train, unavailable, without_timings
from tiny_models import DATA, save_model, write_records

import orchestrator
from orchestrator import get_solver_from_xp
from orchestrator.errors import OrchError
from orchestrator.project.discovery import find_project
from orchestrator.recipes.hf import cache, hub
from orchestrator.recipes.hf.checks import check_sft
from orchestrator.recipes.hf.options import ModelOptions

REAL = "distilbert/distilgpt2"
SHORT = [
    "model.name=tiny",
    "optim.updates_per_epoch=4",
    "optim.lr=0.01",
    "schedule.warmup=0",
    "num_threads=1",
]
SFT = ["solver=sft", "datasource.train=data/sft.jsonl", *SHORT]
DPO = ["solver=dpo", "datasource.train=data/dpo.jsonl", *SHORT]
FULL = "model.lora.use=false"
STOPPABLE = ["plugins=[faulty.Faulty]", "model.lora.dropout=0.1"]
TOKENS = torch.arange(3, 27).view(2, 12)


@pytest.fixture
def lab(builtin, monkeypatch):
    save_model(builtin.root / "tiny", layers=1)
    shutil.copytree(DATA, builtin.root / "data")
    shutil.copy(FIXTURES / "faulty.py", builtin.root)
    return builtin


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def logits_of(status):
    return logits(get_solver_from_xp(status).model)


def pretrained(source):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_training_equals_a_plain_loop_on_transformers_own_loss(lab):
    save_model(lab.root / "tiny", layers=2)
    settings = [
        FULL,
        "optim.grad_accumulation=4",
        "model.activation_checkpointing=true",
        "optim.optimizer=sgd",
    ]
    status = train(
        *SFT, *settings, "dataset.shuffle=false", "schedule.name=constant", "optim.max_norm=null"
    )
    solver, model, losses = get_solver_from_xp(status), pretrained("tiny"), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    for step in range(4):
        items = [solver.datasets["train"][8 * step + index] for index in range(8)]
        batch, lengths = solver.collate(items), torch.tensor([len(item[0]) for item in items])
        optimizer.zero_grad()
        loss = model(**batch, attention_mask=torch.arange(lengths.max()) < lengths[:, None]).loss
        loss.backward()
        optimizer.step()
        losses[step + 1] = loss.item()
    assert recorded(status)["loss"] == pytest.approx(losses, rel=1e-5)
    close(logits(solver.model), logits(model))


def test_dpo_has_the_papers_loss_against_the_model_that_it_began_with(lab):
    first = train(*SFT)
    status = train(*DPO, f"continue_from={first.sig}", "solver.beta=0.5")
    assert recorded(status)["loss"][1] == pytest.approx(math.log(2))
    solver, reference = get_solver_from_xp(status), get_solver_from_xp(first).model

    def likelihood(model, sequence):
        batch = solver.collate([[sequence]])
        return -model(**batch).loss.item() * int((batch["labels"][:, 1:] >= 0).sum())

    rewards = [
        [0.5 * (likelihood(solver.model, item) - likelihood(reference, item)) for item in pair]
        for pair in solver.datasets["valid"]
    ]
    margins = [chosen - rejected for chosen, rejected in rewards]
    valid = status.history[-1]["valid"]
    assert valid["margin"] == pytest.approx(sum(margins) / 4, rel=1e-3) and valid["margin"] > 0
    assert valid["loss"] == pytest.approx(
        sum(math.log1p(math.exp(-item)) for item in margins) / 4, abs=1e-4
    )
    assert solver.measure("valid")["margin"] == pytest.approx(valid["margin"])


def test_continuing_starts_from_the_same_function_whatever_the_adapters(lab):
    save_model(lab.root / "tiny", family="gpt2", layers=1)  # It keeps its weights transposed.
    expected = logits(model := get_solver_from_xp(source := train(*SFT)).model)
    assert (expected - logits(pretrained("tiny"))).abs().max() > 0.1
    assert all(".lora_" in name for name in model.state_dict())
    for recipe, change in [
        (SFT, "model.lora.rank=2"),
        (DPO, "model.lora.rank=2"),
        (SFT, FULL),
        (DPO, "seed=1"),
    ]:
        source = train(
            *recipe,
            change,
            f"continue_from={source.sig}",
            "optim.lr=0",
            "optim.updates_per_epoch=1",
        )
        close(logits((solver := get_solver_from_xp(source)).model), expected)
        if recipe is DPO:
            close(logits(solver.reference), expected)


def test_a_stopped_dpo_keeps_its_reference_and_refuses_other_data(lab):
    settings = [*DPO, *STOPPABLE, "model.lora.rank=2", f"continue_from={train(*SFT).sig}"]
    unbroken = train(*settings)
    lab.write("die-at", "stopped 2")
    assert orchestrator.run([*settings, "label=stopped"]).state == "cancelled"
    original = (data := lab.root / "data/dpo.jsonl").read_text()
    data.write_text(original.replace("scancel", "kill"))
    with pytest.raises(orchestrator.OrchError, match=r"the data in data/dpo\.jsonl has changed"):
        orchestrator.run([*settings, "label=stopped"])
    refused = orchestrator.run([*settings, "label=stopped"], on_drift="accept")
    assert "datasource.train have changed" in refused.exit_record.message
    data.write_text(original)
    resumed = train(*settings, "label=stopped")
    assert without_timings(resumed.history) == without_timings(unbroken.history)
    assert torch.equal(logits_of(resumed), logits_of(unbroken))


def test_an_adapter_or_a_reference_is_never_put_on_other_weights(lab):
    status, aligned = train(*SFT), train(*DPO, FULL, "optim.updates_per_epoch=1")
    save_model(lab.root / "tiny", seed=1, layers=1)
    for trained in (status, aligned):
        with pytest.raises(OrchError, match="has other weights"):
            get_solver_from_xp(trained)
    assert "has other weights" in failure(*SFT, f"continue_from={status.sig}")
    assert "linear layers are: q_proj, k_proj" in failure(
        *SFT, "model.lora.targets=[q_proj,c_attn]"
    )
    (lab.root / "tiny/config.json").unlink()
    assert "needs it to open" in orch("export", aligned.sig, "out", status=2).stderr


PLUGINS = """
from orchestrator import Plugin


class Supply(Plugin):
    def supply_datasets(self, solver):
        records = ({"instruction": "Hi " * size, "output": "Yo"} for size in (*range(1, 9), 200))
        return {"train": solver.tokenize(records)}


class Thaw(Plugin):
    def after_model(self, solver, model):
        model.get_input_embeddings().requires_grad_()
"""


def test_plugins_in_a_fine_tuning(lab):
    lab.write("tuning_plugins.py", PLUGINS)
    status = train(
        *SFT,
        "datasource.train=null",
        "plugins=[tuning_plugins.Supply]",
        "optim.updates_per_epoch=1",
    )
    assert "9 records (chat)" in (log := status.attempt.log().read_text()) and "1 dropped" in log
    assert get_solver_from_xp(status).pretrained.format == "chat"
    result = json.loads(orch("eval", status.sig, "--data", "data/sft.jsonl", "--json").stdout)
    assert result["metrics"]["loss"] > 0
    assert "embed_tokens.weight would learn" in failure(*SFT, "plugins=[tuning_plugins.Thaw]")


def test_eval_predict_and_export_of_an_adapter(lab):
    from peft import PeftModel
    from transformers import AutoTokenizer

    save_model(lab.root / "tiny", layers=2)  # With one, all prompts get the same answer.
    lab.write("tiny/generation_config.json", '{"eos_token_id": 1, "temperature": 0.9}')
    status = train(*DPO, f"continue_from={train(*SFT).sig}", "solver.max_new_tokens=6")
    expected = logits_of(status)
    orch("eval", status.sig)
    [row] = json.loads(orch("ls", "--where", "eval.default.margin>0", "--json").stdout)
    assert row["sig"] == status.sig
    with open("data/dpo.jsonl", "a") as file:
        file.write('{"prompt": "a", "chosen": "b", "rejected": "c"}\n')
    assert "other records would be held out" in orch("eval", status.sig, status=2).stderr
    (lab.root / "data/dpo.jsonl").rename("pairs.jsonl")
    result = json.loads(orch("eval", status.sig, "--data", "pairs.jsonl", "--json").stdout)
    assert 0 < result["metrics"]["margin"] != status.metrics["valid"]["margin"]

    orch("export", status.sig, "merged")
    orch("export", status.sig, "adapter", "--adapter")
    orch("export", status.sig, "model.pt2", "--format", "pt2")
    plain = pretrained("merged")
    close(logits(plain), expected)
    assert plain.generation_config.eos_token_id == [1, 2]
    assert plain.generation_config.temperature == 0.9
    generation = json.loads((lab.root / "adapter/generation_config.json").read_text())
    assert generation["eos_token_id"] == [1, 2]
    close(logits(PeftModel.from_pretrained(pretrained("tiny"), "adapter")), expected)
    program = torch.export.load("model.pt2").module()
    close(program(TOKENS), expected)
    close(program(TOKENS[:1, :5]), expected[:1, :5])

    words = AutoTokenizer.from_pretrained("merged")
    prompts = ["Hi", "Which jobs does ada have?", "é"]
    answers = []
    for prompt in prompts:
        asked = [{"role": "user", "content": prompt}]
        inputs = words.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        tokens = plain.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        answers.append(words.decode(tokens, skip_special_tokens=True))
    lines = orch("predict", status.sig, "--input", *prompts, "--batch-size", 3).stdout.splitlines()
    assert [json.loads(line)["output"] for line in lines] == answers and len(set(answers)) == 3
    assert (
        "more than the 160" in orch("predict", status.sig, "--input", "é " * 100, status=2).stderr
    )


def relative_error(found, wanted, start):
    """How much of the way from the logits `start` to those `wanted` is wrong in those `found`."""
    return float((found - wanted).norm() / (wanted - start).norm())


SMALL_IN_BFLOAT16 = [*SFT, "dtype=bfloat16", "optim.lr=0.0001", "optim.updates_per_epoch=2"]
STILL_IN_BFLOAT16 = [
    "dtype=bfloat16",
    "model.lora.rank=2",
    "optim.lr=0",
    "optim.updates_per_epoch=1",
]


def rounded_base():
    return pretrained("tiny").bfloat16().float()


def exact_logits(model):
    """Without the noise of computing in bfloat16."""
    return logits(model.float())


def test_an_adapter_on_bfloat16_weights_is_exported_whole(lab):
    from transformers import AutoModelForCausalLM

    status = train(*SMALL_IN_BFLOAT16)
    trained = get_solver_from_xp(status).model
    assert trained.get_input_embeddings().weight.dtype == torch.bfloat16
    expected, start = exact_logits(trained), logits(rounded_base())
    orch("export", status.sig, "merged")
    orch("export", status.sig, "model.pt2", "--format", "pt2")
    orch("export", status.sig, "on-a-cpu", "dtype=float32")
    for folder in ("merged", "on-a-cpu"):
        assert (
            relative_error(logits(AutoModelForCausalLM.from_pretrained(folder)), expected, start)
            < 0.01
        )
    assert (
        relative_error(torch.export.load("model.pt2").module()(TOKENS).detach(), expected, start)
        < 0.01
    )


def test_what_another_xp_learned_is_not_rounded_away_under_a_new_adapter(lab):
    cases = [
        (SMALL_IN_BFLOAT16, DPO, rounded_base()),
        ([*SMALL_IN_BFLOAT16, FULL], SFT, pretrained("tiny")),
    ]
    for settings, recipe, base in cases:
        source = train(*settings)
        expected = exact_logits(get_solver_from_xp(source).model)
        solver = get_solver_from_xp(
            train(*recipe, *STILL_IN_BFLOAT16, f"continue_from={source.sig}")
        )
        for model in (solver.model, getattr(solver, "reference", solver.model)):
            assert relative_error(exact_logits(model), expected, logits(base)) < 0.01


def test_two_ranks_match_one_and_keep_what_another_xp_learned_with_ddp_and_fsdp(lab):
    """One pair of ranks trains all the XPs, since each process has to import transformers."""
    sgd = ["optim.optimizer=sgd", "optim.grad_accumulation=2"]
    sgd += ["model.activation_checkpointing=true", "optim.updates_per_epoch=2"]
    source = train(*SFT, "model.lora.rank=2")
    first = f"continue_from={source.sig}"
    cases = [[*SFT, *sgd], [*SFT, *sgd, FULL, first], [*DPO, *sgd, first], [*DPO, *sgd, FULL]]
    rounded_source = train(*SMALL_IN_BFLOAT16)
    still = [*DPO, *STILL_IN_BFLOAT16, f"continue_from={rounded_source.sig}"]

    def with_each_strategy(case):
        return [[*case, "label=two", f"fsdp.use={sharded}"] for sharded in (False, True)]

    ranks = lab.start_ranks(
        2, [run for case in (*cases, still) for run in with_each_strategy(case)]
    )
    merged = train(*SFT, FULL, first, "optim.lr=0", "optim.updates_per_epoch=1")
    close(logits_of(merged), logits_of(source))
    alone = [train(*case) for case in cases]
    assert [process.wait() for process in ranks] == [0, 0]

    for case, single in zip(cases, alone, strict=True):
        expected = logits_of(single)
        for overrides in with_each_strategy(case):
            status = train(*overrides)
            assert status.attempt.heartbeat().ranks == 2
            assert recorded(status)["loss"] == pytest.approx(recorded(single)["loss"], rel=1e-4)
            valid_loss = single.metrics["valid"]["loss"]
            assert status.metrics["valid"]["loss"] == pytest.approx(valid_loss, rel=1e-4)
            close(logits_of(status), expected)

    expected = exact_logits(get_solver_from_xp(rounded_source).model)
    for overrides in with_each_strategy(still):
        status = train(*overrides)
        assert status.attempt.heartbeat().ranks == 2
        assert status.metrics["valid"]["loss"] == pytest.approx(math.log(2))
        kept = exact_logits(get_solver_from_xp(status).model)
        assert relative_error(kept, expected, logits(rounded_base())) < 0.01


def test_data_is_tokenized_once_for_each_content(lab):
    def preprocess(*more):
        return orch("preprocess", "sft", *SFT[1:], *more).stdout

    assert "160 records (chat)" in (said := preprocess()) and "Tokenized now" in said
    assert not (lab.root / "outputs/xps").exists()
    shutil.copy("data/sft.jsonl", "moved.jsonl")
    assert "From the cache" in preprocess("datasource.train=moved.jsonl", "--optim.lr", "1")
    assert "From the cache" in train(*SFT).attempt.log().read_text()
    assert "truncated" in preprocess("solver.max_length=44") and "Tokenized now" in preprocess(
        "solver.format=auto", "solver.too_long=drop"
    )
    for path in lab.root.glob("outputs/cache/tokens/*/tokens"):
        path.write_bytes(path.read_bytes()[:100])
    assert "Tokenized now" in preprocess()
    with open("data/sft.jsonl", "a") as file:
        file.write('\n{"instruction": "a"}\n')
    assert (
        "sft.jsonl, line 162: it has no 'output'"
        in orch("preprocess", "sft", *SFT[1:], status=2).stderr
    )
    assert not list(lab.root.glob("outputs/cache/tokens/.*"))


def test_preprocess_shows_an_example_and_names_the_line_that_the_template_cannot_write(lab):
    asked = r"<s><|user|>\nLet job 6990 start.<|end|>\n<|assistant|>\n"
    answer = "⟦scontrol release 6990<|end|>⟧"
    for _ in ("tokenized now", "from the cache"):
        assert (
            f"Example, with ⟦what is learned⟧: {asked}{answer}\n"
            in orch("preprocess", "sft", *SFT[1:]).stdout
        )
    assert orch("preprocess", "dpo", *DPO[1:]).stdout.splitlines()[-2:] == [
        f"Chosen, with ⟦what is learned⟧: {asked}{answer}",
        f"Rejected, with ⟦what is learned⟧: {asked}⟦Try turning it off and on again.<|end|>⟧",
    ]
    record = {"instruction": "Hi", "output": "Yo"}
    write_records(lab.root / "tools.jsonl", [record, {**record, "tools": [{"name": "wx"}]}])
    settings = ["sft", *SFT[1:], "datasource.train=tools.jsonl"]
    assert "2 records" in orch("preprocess", *settings, "+solver.ignore=[tools]").stdout
    said = orch("preprocess", *settings, status=2).stderr
    assert "tools.jsonl, line 2: the model's chat template leaves out its 'tools'" in said
    assert "'+solver.ignore=[tools]'" in said


def test_tokens_are_made_again_for_other_stop_tokens_and_by_a_newer_orch(lab, monkeypatch):
    def preprocess():
        return orch("preprocess", "sft", *SFT[1:]).stdout

    assert "Tokenized now" in preprocess()
    lab.write("tiny/generation_config.json", '{"eos_token_id": [1, 2]}')
    assert "Tokenized now" in preprocess() and "From the cache" in preprocess()
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    assert "Tokenized now" in preprocess()


def test_bad_data_and_models_are_refused_before_anything_is_queued(lab):
    write_records(lab.root / "late.jsonl", [*[{"text": "a"}] * 300, {"text": None}])
    lab.write("bad.csv", "prompt,completion\na,b\nc,\n")
    lab.write("t5/config.json", '{"model_type": "t5", "is_encoder_decoder": true}')
    lab.write("t5/model.safetensors", "")
    lab.write("half/config.json", "{}")
    lab.write("half/model.safetensors.index.json", '{"weight_map": {"a": "model-2.safetensors"}}')
    lab.write("header.csv", "prompt,completion\n")
    for override, message in {
        "model.name=half": "has no model-2.safetensors",
        "datasource.train=header.csv": "datasource.train has no records",
        "datasource.train=null": "datasource.train is not set",
        "datasource.train=data/sft.json": "Did you mean 'sft.jsonl'",
        "datasource.valid=bad.csv": "bad.csv, line 3: its 'completion' is empty",
        "model.name=t5": "not a causal language model",
        "model.name=data": "no config.json",
        "model.lora.rank=0": "model.lora.rank is 0",
    }.items():
        assert message in orch("launch", *SFT, override, status=2).stderr
    lab.write("book.txt", "word " * 2000)

    def problems(data, batch_size):
        values = {
            "solver": {"_target_": "orchestrator.recipes.sft.SFTSolver"},
            "model": {"name": "tiny"},
        }
        values |= {"datasource": {"train": data}, "dataset": {"batch_size": batch_size}}
        return "".join(check_sft(values, find_project(), thorough=True))

    assert (
        "late.jsonl, line 301"
        in orch("validate", *SFT, "datasource.train=late.jsonl", "--no-imports", status=2).stderr
    )
    assert "160 samples, 8 held out" in problems("data/sft.jsonl", 200)
    assert not problems("book.txt", 2)
    assert not (lab.root / "outputs/xps").exists()


class GatedHub(BaseHTTPRequestHandler):
    """The hub serves no gated model here. This answers for one as it does."""

    def do_HEAD(self):
        is_allowed = self.headers.get("Authorization") == "Bearer hf_made_up_token"
        self.send_response(200 if is_allowed else 401)
        own = (
            {"ETag": '"e"', "X-Repo-Commit": "a" * 40}
            if is_allowed
            else {"X-Error-Code": "GatedRepo"}
        )
        for name, value in {**own, "Content-Length": "2"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")


def test_a_gated_model_needs_a_token_before_anything_is_queued(builtin):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(builtin.root / "hf"),
        }
        overrides = [
            "solver=sft",
            "model.name=some/gated",
            f"datasource.train={DATA / 'sft.jsonl'}",
        ]
        said = builtin.orch("launch", *overrides, env=env, status=2).stderr
        assert "'some/gated', but it is gated" in said and "No token is set" in said
        assert not (builtin.root / "outputs/xps").exists()
        builtin.write(".env", "HF_TOKEN=hf_made_up_token\n")
        assert (
            "Would submit 1 XP" in builtin.orch("launch", *overrides, "--dry-run", env=env).stderr
        )
        server.shutdown()


@pytest.fixture
def real(lab, monkeypatch):
    monkeypatch.delenv("RES_OPTIONS")  # The download needs DNS.
    try:
        hub.locate(ModelOptions(REAL), lab.root.joinpath)
    except OrchError as error:
        unavailable(f"needs the Hugging Face hub: {error}")
    return lab


def test_a_real_model_is_fine_tuned_through_a_grid_resumed_exported_and_aligned(real):
    """That resuming is exact is shown on a tiny model, in the test of a stopped DPO."""
    small = [f"model.name={REAL}", "dataset.batch_size=2", "optim.lr=0.002", "model.lora.rank=4"]
    small += ["dataset.valid.num_samples=2"]
    steps = ["optim.updates_per_epoch=3", "checkpoint.every_steps=1"]
    settings = [*SFT, *STOPPABLE, *small, *steps, "label=killed"]
    real.grid("tune", f"launcher.slurm(gpus=0)({settings!r})")
    real.write("die-at", "killed 2")
    assert "Tokenized now" in orch("preprocess", "grids/tune.py").stdout
    orch("grid", "grids/tune.py")
    [resumed] = real.statuses("tune")
    assert [attempt.exit_record().state for attempt in resumed.attempts] == ["failed", "completed"]
    assert resumed.attempt.heartbeat().first_step == 1
    start = get_solver_from_xp(resumed, restore=False)
    assert resumed.metrics["valid"]["loss"] < start.measure("valid")["loss"]
    assert sum(path.stat().st_size for path in resumed.folder.rglob("*")) < 20e6

    orch("export", resumed.sig, "merged")
    solver, plain = get_solver_from_xp(resumed), pretrained("merged")
    torch.testing.assert_close(logits(plain), logits(solver.model), atol=1e-3, rtol=1e-4)
    batch = solver.collate([solver.datasets["valid"][index] for index in range(2)])
    with torch.no_grad():
        step = solver.step(batch)
        assert float(step.loss / step.weight) == pytest.approx(float(plain(**batch).loss), rel=1e-4)

    aligned = train(*DPO, *small, f"continue_from={resumed.sig}", "optim.updates_per_epoch=2")
    assert recorded(aligned)["margin"][1] == pytest.approx(0, abs=1e-4)
    assert aligned.metrics["valid"]["margin"] > 0.1
    assert aligned.metrics["valid"]["accuracy"] == 1
