"""Which tokens a record gives, and which of them the loss counts."""

import itertools
from collections import Counter

import pytest
from tiny_models import TEMPLATE, tokenizer

from orchestrator.recipes.hf.encoding import Encoder, ids_of
from orchestrator.recipes.hf.options import Options
from orchestrator.recipes.hf.samples import BadRecord

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
TURN = "<|user|>\nHi<|end|>\n<|assistant|>\n"
FORGETFUL = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('#')[-1]")


def encoder(template=TEMPLATE, **options):
    return Encoder(tokenizer(template), Options(**options), None)


def shown(coder, samples):
    """The text of each sample, with brackets around what counts."""
    texts = []
    for tokens in coder.encode(samples):
        runs = [(counts, ids_of(list(run))) for counts, run in itertools.groupby(tokens, lambda token: token >= 0)]
        texts.append("".join(("[{}]" if counts else "{}").format(coder.tokenizer.decode(ids)) for counts, ids in runs))
    return texts


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"text": "Café"}, {}, "<s>[Café</s>]"),
        ("a line", {}, "<s>[a line</s>]"),
        ({"prompt": "<s>Hi", "completion": " you</s>"}, {}, "<s>Hi[ you</s>]"),
        ({"Prompt": "Cancel", "completion": " job", "text": "x"}, {}, "<s>Cancel[ job</s>]"),
        ({"prompt": "Cancel ", "completion": "job"}, {}, "<s>Cancel [job</s>]"),
        ({"q": "1+1=", "a": 2, "instruction": "x"}, {"fields": {"prompt": "q", "completion": "a"}}, "<s>1+1=[2</s>]"),
        ({"prompt": "Hi", "completion": "Yo"}, {"format": "chat"}, f"<s>{TURN}[Yo<|end|>]"),
        ({"prompt": [USER], "completion": [ANSWER]}, {}, f"<s>{TURN}[Yo<|end|>]"),
        ({"prompt": [USER, ANSWER, USER], "completion": "Yo"}, {}, f"<s>{TURN}Yo<|end|>\n{TURN}[Yo<|end|>]"),
        ({"instruction": "Hi", "input": "", "output": "Yo"}, {}, f"<s>{TURN}[Yo<|end|>]"),
        (
            {"instruction": "Hi", "input": "you", "output": "Yo"},
            {"template": None},
            "<s>### Instruction:\nHi\n\n### Input:\nyou\n\n### Response:\n[Yo</s>]",
        ),
        ({"messages": [USER, ANSWER, USER, ANSWER, USER]}, {}, f"<s>{TURN}[Yo<|end|>]\n{TURN}[Yo<|end|>]"),
        (
            {"system": "Be", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
            {},
            f"<s><|system|>\nBe<|end|>\n{TURN}[Yo<|end|>]",
        ),
    ],
)
def test_only_the_answers_count(record, options, expected):
    coder = encoder(**options)
    assert shown(coder, coder.layouts.supervised(record)) == [expected]


@pytest.mark.parametrize(("prompt", "completion"), [("a ", "b"), ("a", "b"), ("a", " b"), ("a\n", "b")])
def test_a_tokenizer_that_starts_each_text_with_a_blank_puts_none_before_the_answer(prompt, completion):
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "\n", "▁a", "▁b", "▁ab"]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b")]
    coder = Encoder(LlamaTokenizer(dict(zip(pieces, itertools.count())), merges), Options(), None)
    [tokens] = coder.encode(coder.layouts.supervised({"prompt": prompt, "completion": completion}))
    assert coder.tokenizer.decode(ids_of(tokens), skip_special_tokens=True) == prompt + completion
    assert [~token for token in tokens if token < 0] == coder.tokenizer(prompt)["input_ids"]


def test_a_chat_has_the_tokens_that_transformers_gives_it():
    coder, messages = encoder(), [USER, ANSWER, {"role": "user", "content": " Cancel job\n"}, ANSWER]
    [tokens] = coder.encode(coder.layouts.supervised({"messages": messages}))
    assert ids_of(tokens) == coder.tokenizer.apply_chat_template(messages)["input_ids"][:-1]


def test_a_turn_that_the_template_rewrites_later_is_learned_as_it_was_said():
    coder, thinking = encoder(FORGETFUL), {"role": "assistant", "content": "Hm#Yo"}
    assert shown(coder, coder.layouts.supervised({"messages": [USER, thinking, USER, thinking]})) == [
        f"<s>{TURN}[Hm#Yo<|end|>]",
        f"<s>{TURN}Yo<|end|>\n{TURN}[Hm#Yo<|end|>]",
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Hi", "chosen": "Yo", "rejected": "No"},
        {"prompt": [USER], "chosen": [ANSWER], "rejected": "No"},
        {"prompt": "Hi", "chosen": [USER, ANSWER], "rejected": [USER, {"role": "assistant", "content": "No"}]},
    ],
)
def test_a_pair(record):
    coder = encoder()
    assert shown(coder, coder.layouts.preferred(record)) == [f"<s>{TURN}[Yo<|end|>]", f"<s>{TURN}[No<|end|>]"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([1], "it is a list"),
        ({"question": "a"}, "only: question. .*solver.fields.prompt"),
        ({"question": "a", "answer": "b"}, "no 'prompt', only: question, answer"),
        ({"prompt": "", "completion": "b"}, "'prompt' is empty"),
        ({"prompt": "a"}, "no 'completion', only: prompt"),
        ({"prompt": "a", "completion": " "}, "'completion' is empty"),
        ({"prompt": "a", "completion": float("nan")}, "must be text"),
        ({"messages": "[]"}, "must be a list of messages"),
        ({"messages": [USER]}, "no answer"),
        ({"messages": [USER, {"role": "asistant", "content": "a"}]}, "message 2 .*Did you mean 'assistant'"),
        ({"messages": [USER, {"role": "assistant"}]}, "content of message 2"),
    ],
)
def test_bad_records(record, message):
    with pytest.raises(BadRecord, match=message):
        encoder().layouts.supervised(record)


def test_a_chat_needs_a_template_that_takes_it():
    for template, message in {None: "no chat template", "{{ raise_exception('Odd roles') }}": "Odd roles"}.items():
        with pytest.raises(BadRecord, match=message):
            encoder(template).layouts.supervised({"messages": [USER, ANSWER]})


def test_what_is_too_long():
    def fit(item, is_text=False, **options):
        return list(encoder(max_length=3, **options).fit(item, is_text, tally := Counter())), +tally

    assert fit([[1, 2, 3, 4, 5, 6]], is_text=True) == ([[[1, 2, 3]], [[3, 4, 5]], [[5, 6]]], {})
    assert fit([[-1, 2, 3, 4], [-1, 5]]) == ([[[-1, 2, 3], [-1, 5]]], {"truncated": 1})
    assert fit([[-1, 2, 3, 4], [-1, 2, 3, 5]]) == ([], {"dropped": 1})
    assert fit([[-1, -2, -3, 4]]) == fit([[-1, 2, 3, 4]], too_long="drop") == ([], {"dropped": 1})
    with pytest.raises(BadRecord, match="4 tokens, and 3 is the limit"):
        fit([[-1, 2, 3, 4]], too_long="error")


def test_a_prompt_is_laid_out_as_in_training():
    coder = encoder()
    for given, trained_on, expected in [
        ("Hi", "chat", f"<s>{TURN}"),
        ("Hi", "text", "<s>Hi"),
        ({"messages": [USER, ANSWER]}, "text", f"<s>{TURN}"),
        ({"prompt": "Hi", "completion": "Yo"}, "chat", "<s>Hi"),
    ]:
        [tokens] = coder.encode([coder.layouts.prompt(given, trained_on)], ends=False)
        assert coder.tokenizer.decode(ids_of(tokens)) == expected
