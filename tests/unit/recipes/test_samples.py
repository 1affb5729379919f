"""Which tokens a record gives, and which of them the loss counts."""

import itertools
from collections import Counter

import pytest
from tiny_models import TEMPLATE, encoder, shown

from orchestrator.recipes.hf.encoding import Encoder, ids_of
from orchestrator.recipes.hf.options import TuningOptions
from orchestrator.recipes.hf.samples import BadRecord

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
TURN = "<|user|>\nHi<|end|>\n<|assistant|>\n"
FORGETFUL = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('#')[-1]")


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"text": "Café"}, {}, "<s>[Café</s>]"),
        ("a line", {}, "<s>[a line</s>]"),
        ({"prompt": "<s>Hi", "completion": " you</s>"}, {}, "<s>Hi[ you</s>]"),
        ({"Prompt": "Cancel", "completion": " job", "text": "x"}, {}, "<s>Cancel[ job</s>]"),
        ({"prompt": "Cancel ", "completion": "job"}, {}, "<s>Cancel [job</s>]"),
        (
            {"q": "1+1=", "a": 2, "instruction": "x"},
            {"fields": {"prompt": "q", "completion": "a"}},
            "<s>1+1=[2</s>]",
        ),
        ({"prompt": "Hi", "completion": "Yo"}, {"format": "chat"}, f"<s>{TURN}[Yo<|end|>]"),
        ({"prompt": [USER], "completion": [ANSWER]}, {}, f"<s>{TURN}[Yo<|end|>]"),
        (
            {"prompt": [USER, ANSWER, USER], "completion": "Yo"},
            {},
            f"<s>{TURN}Yo<|end|>\n{TURN}[Yo<|end|>]",
        ),
        ({"instruction": "Hi", "input": "", "output": "Yo"}, {}, f"<s>{TURN}[Yo<|end|>]"),
        (
            {"instruction": "Hi", "input": "you", "output": "Yo"},
            {"template": None},
            "<s>### Instruction:\nHi\n\n### Input:\nyou\n\n### Response:\n[Yo</s>]",
        ),
        (
            {"messages": [USER, ANSWER, USER, ANSWER, USER]},
            {},
            f"<s>{TURN}[Yo<|end|>]\n{TURN}[Yo<|end|>]",
        ),
        (
            {
                "system": "Be",
                "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}],
            },
            {},
            f"<s><|system|>\nBe<|end|>\n{TURN}[Yo<|end|>]",
        ),
    ],
)
def test_only_the_answers_count(record, options, expected):
    coder = encoder(**options)
    assert shown(coder, coder.layouts.supervised(record)) == [expected]


@pytest.mark.parametrize(
    ("prompt", "completion"), [("a ", "b"), ("a", "b"), ("a", " b"), ("a\n", "b")]
)
def test_a_tokenizer_that_starts_each_text_with_a_blank_puts_none_before_the_answer(
    prompt, completion
):
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "\n", "▁a", "▁b", "▁ab"]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b")]
    coder = Encoder(
        LlamaTokenizer(dict(zip(pieces, itertools.count())), merges), TuningOptions(), None
    )
    [tokens] = coder.encode(coder.layouts.supervised({"prompt": prompt, "completion": completion}))
    assert coder.tokenizer.decode(ids_of(tokens), skip_special_tokens=True) == prompt + completion
    assert [~token for token in tokens if token < 0] == coder.tokenizer(prompt)["input_ids"]


def test_a_chat_has_the_tokens_that_transformers_gives_it():
    coder, messages = (
        encoder(),
        [USER, ANSWER, {"role": "user", "content": " Cancel job\n"}, ANSWER],
    )
    [tokens] = coder.encode(coder.layouts.supervised({"messages": messages}))
    assert ids_of(tokens) == coder.tokenizer.apply_chat_template(messages)["input_ids"][:-1]


def test_a_turn_that_the_template_rewrites_later_is_learned_as_it_was_said():
    coder, thinking = encoder(FORGETFUL), {"role": "assistant", "content": "Hm#Yo"}
    assert shown(
        coder, coder.layouts.supervised({"messages": [USER, thinking, USER, thinking]})
    ) == [
        f"<s>{TURN}[Hm#Yo<|end|>]",
        f"<s>{TURN}Yo<|end|>\n{TURN}[Hm#Yo<|end|>]",
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Hi", "chosen": "Yo", "rejected": "No"},
        {"prompt": [USER], "chosen": [ANSWER], "rejected": "No"},
        {
            "prompt": "Hi",
            "chosen": [USER, ANSWER],
            "rejected": [USER, {"role": "assistant", "content": "No"}],
        },
    ],
)
def test_a_pair(record):
    coder = encoder()
    assert shown(coder, coder.layouts.preferred(record)) == [
        f"<s>{TURN}[Yo<|end|>]",
        f"<s>{TURN}[No<|end|>]",
    ]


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
        (
            {"messages": [USER, {"role": "asistant", "content": "a"}]},
            "message 2 .*Did you mean 'assistant'",
        ),
        ({"messages": [USER, {"role": "assistant"}]}, "content of message 2"),
    ],
)
def test_bad_records(record, message):
    with pytest.raises(BadRecord, match=message):
        encoder().layouts.supervised(record)


def test_a_chat_needs_a_template_that_takes_it():
    for template, message in {
        None: "no chat template",
        "{{ raise_exception('Odd roles') }}": "Odd roles",
    }.items():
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


SYSTEM = "<|system|>\nBe<|end|>\n"
OTHER = {"role": "assistant", "content": "No"}


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"text": "Yo", "system": "Be"}, {}, "<s>Be\n\n[Yo</s>]"),
        ({"text": "Be Yo", "system": "Be"}, {}, "<s>[Be Yo</s>]"),
        ({"text": "Hi Yo", "response": "Yo", "label": False}, {}, "<s>[Hi Yo</s>]"),
        (
            {"instruction": "Hi", "output": "Yo", "system_prompt": "Be"},
            {},
            f"<s>{SYSTEM}{TURN}[Yo<|end|>]",
        ),
        (
            {"system": "Be", "messages": [{"role": "system", "content": "Be"}, USER, ANSWER]},
            {},
            f"<s>{SYSTEM}{TURN}[Yo<|end|>]",
        ),
        (
            {"system": "Be", "prompt": "Hi", "completion": [USER, ANSWER]},
            {},
            f"<s>{SYSTEM}{TURN}[Yo<|end|>]",
        ),
        (
            {"instruction": "Hi", "output": "Yo", "system": "Be", "history": [["Hi", "No"]]},
            {},
            f"<s>{SYSTEM}{TURN}[No<|end|>]\n{TURN}[Yo<|end|>]",
        ),
        (
            {"prompt": "Hi", "response": "Yo", "history": [USER, OTHER]},
            {"format": "chat"},
            f"<s>{TURN}[No<|end|>]\n{TURN}[Yo<|end|>]",
        ),
        (
            {"prompt": "Hi", "completion": "Yo", "history": [], "tools": "[]", "images": []},
            {},
            "<s>Hi[Yo</s>]",
        ),
        (
            {"instruction": "Hi", "input": "", "context": "you", "output": "Yo"},
            {},
            "<s><|user|>\nHi\n\nyou<|end|>\n<|assistant|>\n[Yo<|end|>]",
        ),
        (
            {"input": "Hi", "output": "Yo"},
            {"fields": {"instruction": "input"}},
            f"<s>{TURN}[Yo<|end|>]",
        ),
        ({"prompt": "Hi you", "context": "you", "answer": "Yo"}, {}, "<s>Hi you[Yo</s>]"),
        (
            {"messages": [USER, OTHER, USER], "response": "Yo"},
            {},
            f"<s>{TURN}[No<|end|>]\n{TURN}[Yo<|end|>]",
        ),
        (
            {"messages": [USER, ANSWER], "weight": 1.0, "label": True, "id": 7},
            {},
            f"<s>{TURN}[Yo<|end|>]",
        ),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "text", "text": "H"}, {"text": "i"}]},
                    ANSWER,
                ]
            },
            {},
            f"<s>{TURN}[Yo<|end|>]",
        ),
        (
            {"Weight": 3, "messages": [{**USER, "name": "Ada"}, ANSWER]},
            {"ignore": ["weight", "Name"]},
            f"<s>{TURN}[Yo<|end|>]",
        ),
    ],
)
def test_a_field_that_changes_the_meaning_is_honoured(record, options, expected):
    coder = encoder(**options)
    assert shown(coder, coder.layouts.supervised(record)) == [expected]


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"weight": "0"}, {"train": False}, {"loss": False}, {"masked": True}]
)
def test_a_turn_of_no_weight_is_context(flag):
    coder, messages = (
        encoder(),
        [{**USER, "weight": 0}, {**OTHER, **flag}, USER, {**ANSWER, "weight": 1}],
    )
    assert shown(coder, coder.layouts.supervised({"messages": messages})) == [
        f"<s>{TURN}No<|end|>\n{TURN}[Yo<|end|>]"
    ]


PLAIN = {"prompt": "Hi", "completion": "Yo"}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"messages": [USER, {**ANSWER, "weight": 0.5}]},
            r"message 2 has weight=0.5.*ignore=\[weight\]",
        ),
        (
            {"messages": [{**USER, "weight": 1}, ANSWER]},
            "message 1 has weight=1, but only the assistant's",
        ),
        ({"messages": [USER, {**ANSWER, "weight": 0}]}, "no answer"),
        (
            {"messages": [USER, {**ANSWER, "train_detail": [{"train": False}]}]},
            "message 2 has 'train_detail'",
        ),
        ({"messages": [USER, {**ANSWER, "content": " "}]}, "an answer of the assistant is empty"),
        ({"messages": [USER, {**ANSWER, "thinking": "a", "reasoning": "b"}]}, "must be one text"),
        (
            {"messages": [{**USER, "content": [{"type": "image", "text": ""}]}, ANSWER]},
            "part of the type 'image'",
        ),
        (
            {"messages": [{**USER, "content": [{"text": "a", "image": "a.png"}]}, ANSWER]},
            "part of the type 'image'",
        ),
        ({"messages": [{**USER, "images": ["a.png"]}, ANSWER]}, "message 1 has 'images'"),
        (
            {"messages": [{**USER, "name": "Ada"}, ANSWER]},
            r"leaves out the 'name' .*'Ada'.*ignore=\[name\]",
        ),
        ({"messages": [USER, ANSWER], "Images": ["a.png"]}, "it has 'Images'"),
        (
            {"messages": [USER, ANSWER], "context": "Paris"},
            "its 'context', 'Paris', would be left out",
        ),
        (
            {"messages": [USER, ANSWER], "reasoning": "Hm"},
            "its 'reasoning', 'Hm', would be left out",
        ),
        (
            {"messages": [USER, ANSWER], "documents": [{"text": "a"}]},
            "'documents' for the model's chat template",
        ),
        (
            {"messages": [USER, ANSWER], "chat_template_kwargs": {"mood": "glad"}},
            "'mood' for the model's chat",
        ),
        (
            {"messages": [USER, ANSWER], "chat_template_kwargs": {"messages": [1]}},
            "'messages' for the model's chat",
        ),
        (
            {"messages": [USER, ANSWER], "tools": "wx()"},
            r"its 'tools' is the text .*ignore=\[tools\]",
        ),
        (
            {"instruction": "Hi", "output": "Yo", "history": ["Hi"]},
            r"list of \[request, answer\] pairs",
        ),
        (
            {"instruction": "Hi", "output": "Yo", "input": "a", "context": "Paris"},
            "its 'context', 'Paris'",
        ),
        (
            {**PLAIN, "context": "Paris"},
            r"its 'context', 'Paris', would be left out.*ignore=\[context\]",
        ),
        ({**PLAIN, "history": [["a", "b"]]}, "it has 'history', which plain text has no place for"),
        ({**PLAIN, "tools": [{"name": "wx"}]}, "it has 'tools', which plain text has no place for"),
        ({**PLAIN, "thinking": "Hm"}, "its 'thinking', 'Hm', would be left out"),
        ({**PLAIN, "weight": "0"}, "it has weight=0"),
        ({**PLAIN, "label": False}, "label=false, which marks an answer to avoid"),
        (
            {"text": "Hi", "response": "Yo"},
            "its 'response', 'Yo', would be left out.*fields.prompt=text",
        ),
        (
            {"text": "Is 17 prime, yes or no?", "answer": "yes"},
            "its 'answer', 'yes', would be left out",
        ),
        (
            {"text": "Hi", "history": [["a", "b"]]},
            "it has 'history', which plain text has no place for",
        ),
        (
            {"instruction": "Translate", "prompt": "le chat", "output": "Yo"},
            "its 'prompt', 'le chat', would be left",
        ),
        (
            {"messages": [USER, ANSWER], "instruction": "Be brief"},
            "its 'instruction', 'Be brief', would be left",
        ),
        (
            {"messages": [USER, ANSWER], "response": "Better"},
            "its 'response', 'Better', would be left out",
        ),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(record, message):
    with pytest.raises(BadRecord, match=message):
        encoder().layouts.supervised(record)


def said(*texts):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(texts)
    ]


HH = "\n\nHuman: Hi\n\nAssistant: Ho\n\nHuman: Hi\n\nAssistant:"
START = f"<s>{TURN}Ho<|end|>\n{TURN}"


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        (
            {"chosen": said("Hi", "Ho", "Hi", "Yo"), "rejected": said("Hi", "Ho", "Hi", "No")},
            {},
            [f"{START}[Yo<|end|>]", f"{START}[No<|end|>]"],
        ),
        (
            {
                "chosen": said("Hi", "Ho", "Hi", "Yo", "Hi", "Ho"),
                "rejected": said("Hi", "Ho", "Hi", "No"),
            },
            {},
            [f"{START}[Yo<|end|>]\n{TURN}[Ho<|end|>]", f"{START}[No<|end|>]"],
        ),
        (
            {
                "system": "Be",
                "prompt": "Hi",
                "chosen": said("Hi", "Yo"),
                "rejected": said("Hi", "No"),
            },
            {},
            [f"<s>{SYSTEM}{TURN}[Yo<|end|>]", f"<s>{SYSTEM}{TURN}[No<|end|>]"],
        ),
        (
            {"chosen": [OTHER, *said("Hi", "Yo")], "rejected": [OTHER, *said("Hi", "No")]},
            {},
            [f"<s><|assistant|>\nNo<|end|>\n{TURN}[{answer}<|end|>]" for answer in ("Yo", "No")],
        ),
        (
            {
                "conversations": said("Hi", "Ho", "Hi"),
                "chosen": {"from": "gpt", "value": "Yo"},
                "rejected": OTHER,
            },
            {},
            [f"{START}[Yo<|end|>]", f"{START}[No<|end|>]"],
        ),
        (
            {"instruction": "Hi", "history": [["Hi", "Ho"]], "chosen": "Yo", "rejected": "No"},
            {},
            [f"{START}[Yo<|end|>]", f"{START}[No<|end|>]"],
        ),
        (
            {"chosen": f"{HH} Yo", "rejected": f"{HH} No"},
            {},
            [f"{START}[Yo<|end|>]", f"{START}[No<|end|>]"],
        ),
        (
            {"prompt": HH, "chosen": f"{HH} Yes", "rejected": f"{HH} Yet"},
            {"template": None},
            [f"<s>{HH}[ Yes</s>]", f"<s>{HH}[ Yet</s>]"],
        ),
        (
            {"chosen": f"{HH} Yo\n\nHuman: So\n\nAssistant: Ho", "rejected": f"{HH} No"},
            {"format": "completion"},
            [f"<s>{HH}[ Yo]\n\nHuman: So\n\nAssistant:[ Ho</s>]", f"<s>{HH}[ No</s>]"],
        ),
        (
            {"id": "a1", "chosen": "The sky is blue", "rejected": "The sky is black"},
            {},
            ["<s>The sky is[ blue</s>]", "<s>The sky is[ black</s>]"],
        ),
        (
            {"chosen": "天是蓝的", "rejected": "天是绿的"},
            {},
            ["<s>天是[蓝的</s>]", "<s>天是[绿的</s>]"],
        ),
    ],
)
def test_a_pair_of_transcripts_counts_from_where_they_part(record, options, expected):
    coder = encoder(**options)
    assert shown(coder, coder.layouts.preferred(record)) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"chosen": said("Hi", "Yo"), "rejected": said("Ho", "No")},
            "part at message 1, which is the user's",
        ),
        ({"chosen": f"{HH} Yo", "rejected": "\n\nHuman: So\n\nAssistant: No"}, "part at message 1"),
        (
            {"prompt": "Why?", "chosen": said("Hi", "Yo"), "rejected": said("Hi", "No")},
            "lacks its 'prompt', 'Why",
        ),
        ({"chosen": [ANSWER], "rejected": [OTHER]}, "no 'prompt'"),
        ({"chosen": "Yes", "rejected": "Yet"}, "no 'prompt'"),
        (
            {"question": "Which colour?", "chosen": "It is blue", "rejected": "It is red"},
            "no 'prompt', only: question",
        ),
    ],
)
def test_a_pair_without_one_prompt_is_refused(record, message):
    with pytest.raises(BadRecord, match=message):
        encoder().layouts.preferred(record)


def test_a_text_has_no_window_that_is_all_system():
    windows = encoder(max_length=3).fit([[-1, -2, -3, -4, 5]], True, Counter())
    assert list(windows) == [[[-3, -4, 5]]]


def test_an_example_shows_what_is_learned():
    coder = encoder()
    [chat] = coder.encode(
        coder.layouts.supervised({"messages": said("Hi", "Café", "x" * 1000, "Yo")})
    )
    start, _, end = coder.marked(chat).partition("[... 632 characters ...]")
    assert start.startswith(f"<s>{TURN}⟦Café<|end|>⟧\n<|user|>\nxxx")
    assert end.endswith("xxx<|end|>\n<|assistant|>\n⟦Yo<|end|>⟧")
