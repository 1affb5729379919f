"""What is learned of a chat under templates that behave as those of real models do."""

import csv
import datetime
import json

import pyarrow
import pyarrow.parquet
import pytest
from tiny_models import TEMPLATE, encoder, shown, tokenizer, write_records

from orchestrator.errors import UsageError
from orchestrator.recipes.hf.encoding import Encoder, ids_of
from orchestrator.recipes.hf.options import TuningOptions
from orchestrator.recipes.hf.samples import BadRecord
from orchestrator.util.datafiles import Problems, read_records


def template(body, opening="", head="", closing="<|end|>"):
    """A template that writes each message `m` as `body`, and `opening` before an answer to come."""
    turn = "({{ m.role }})" + body + closing
    prompt = "{% if add_generation_prompt %}(assistant)" + opening + "{% endif %}"
    return head + "{% for m in messages %}" + turn + "{% endfor %}" + prompt


def with_calls(arguments, **parts):
    """One with tools, that writes the arguments `a` of each call as `arguments`."""
    call = "{% set a = c.function.arguments %}<|call|>{{ c.function.name }} " + arguments
    body = "{{ m.content }}{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    return template(
        body, **{"head": "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}", **parts}
    )


ENCODES = with_calls("{{ a | tojson }}")  # Qwen2.5, Llama 3.1
TAKES_BOTH = with_calls("{{ a if a is string else a | tojson }}")  # Qwen3
CONCATENATES = with_calls("{{ '' + a }}")  # DeepSeek V3
PRINTS = with_calls("{{ a }}")
BRACKETS = with_calls("{{ '{' ~ (a if a is string else (a | tojson)[1:-1]) ~ '}' }}")  # Gemma 4
# R1's distillations
DROPS_THOUGHTS = template("{{ m.content.split('</think>')[-1] }}", "<think>\n")
THINKS_LAST = template(  # Qwen3
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}"
)
NEXT_ROLE_ENDS = (  # GLM-4
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}<|call|>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ROLES = ["<|user|>", "<|assistant|>", "<|tool|>"]

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
ASKED = "(user)Hi<|end|>(assistant)"
PARIS = '{"city": "Paris"}'


def calling(*arguments, name="wx"):
    calls = [
        {"id": f"call{number}", "type": "function", "function": {"name": name, "arguments": given}}
        for number, given in enumerate(arguments)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def learned(source, *messages, stops=(), **fields):
    coder = encoder(
        source,
        ["<|call|>", "<think>", "</think>", *(ROLES if source == NEXT_ROLE_ENDS else ())],
        stops,
    )
    return shown(coder, coder.layouts.supervised({"messages": list(messages), **fields}))


# The end of a turn


def test_a_turn_without_a_closing_token_ends_in_the_next_roles_if_the_model_stops_there():
    result = {"role": "tool", "content": "Sun"}
    assert learned(
        NEXT_ROLE_ENDS, USER, ANSWER, USER, calling(PARIS), result, ANSWER, stops=ROLES[::2]
    ) == [
        f"<|user|>Hi<|assistant|>[Yo<|user|>]Hi<|assistant|>"
        f"[wx{PARIS}<|call|><|tool|>]Sun<|assistant|>[Yo<|user|>]"
    ]


def test_any_other_turn_without_a_closing_token_ends_in_end_of_text():
    assert learned(NEXT_ROLE_ENDS, USER, ANSWER, USER, ANSWER) == [
        "<|user|>Hi<|assistant|>[Yo</s>]",
        "<|user|>Hi<|assistant|>Yo<|user|>Hi<|assistant|>[Yo</s>]",
    ]
    foreign = template(
        "{{ m.content }}", closing="<|im_end|>"
    )  # Which this tokenizer takes for plain text.
    assert learned(foreign, USER, ANSWER) == ["(user)Hi<|im_end|>(assistant)[Yo<|im_end|></s>]"]


def test_generation_stops_at_the_token_that_closes_a_turn():
    coder = encoder()
    assert coder.tokenizer.convert_ids_to_tokens(coder.stops) == ["</s>", "<|end|>"]


def test_an_end_of_text_that_the_tokenizer_would_split_is_refused():
    from tokenizers import AddedToken

    words = tokenizer(template("{{ m.content }}", closing=""))
    words.add_special_tokens({"eos_token": AddedToken("STOP", single_word=True)})
    with pytest.raises(
        BadRecord, match="would end in 'STOP', which the tokenizer doesn't read as one token"
    ):
        Encoder(words, TuningOptions(), None).layouts.supervised({"messages": [USER, ANSWER]})


# The start of a turn


def test_an_answer_starts_between_two_tokens():
    source = with_calls("{{ a | tojson }}", opening="<think>")
    coder, messages = encoder(source, ["<|call|>", "<think>"]), [USER, calling({"city": "Paris"})]
    samples = coder.layouts.supervised({"messages": messages})
    assert shown(coder, samples) == [f"{ASKED}[<|call|>wx {PARIS}<|end|>]"]
    messages[1]["content"] = ""  # transformers 5.0 would write "None".
    assert (
        ids_of(coder.encode(samples)[0])
        == coder.tokenizer.apply_chat_template(messages)["input_ids"]
    )


def test_a_system_message_that_is_written_only_into_prompts_is_in_the_context():
    source = (  # Mistral
        "{% for m in messages[1:] %}{% if m.role == 'user' %}(INST)"
        "{% if loop.last %}{{ messages[0].content }} {% endif %}{{ m.content }}(/INST)"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert learned(source, USER, ANSWER, USER, ANSWER, system="Be") == [
        "(INST)Be Hi(/INST)[Yo</s>]",
        "(INST)Hi(/INST)Yo</s>(INST)Be Hi(/INST)[Yo</s>]",
    ]


# Reasoning


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ({"content": "<think>Hm</think>Yo"}, "Hm</think>Yo"),
        ({"content": "Hm\n</think>\nYo"}, "Hm\n</think>\nYo"),
        ({"reasoning_content": "Hm"}, "Hm\n</think>\n\nYo"),
        (
            {"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yo"}]},
            "Hm\n</think>\n\nYo",
        ),
    ],
)
def test_reasoning_that_the_template_drops_is_learned_after_the_prompt_that_opens_it(
    turn, expected
):
    assert learned(DROPS_THOUGHTS, USER, ANSWER | turn) == [f"{ASKED}<think>\n[{expected}<|end|>]"]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_each_turn_has_its_reasoning_and_not_that_of_earlier_turns(key):
    assert learned(THINKS_LAST, USER, {**ANSWER, key: "One"}, USER, {**ANSWER, key: "Two"}) == [
        f"{ASKED}[<think>One</think>Yo<|end|>]",
        f"{ASKED}Yo<|end|>{ASKED}[<think>Two</think>Yo<|end|>]",
    ]


def test_reasoning_in_the_content_or_beside_the_answer_is_written_once():
    expected = [f"{ASKED}[<think>Hm</think>Yo<|end|>]"]
    assert learned(THINKS_LAST, USER, {**ANSWER, "content": "<think>Hm</think>Yo"}) == expected
    coder = encoder(THINKS_LAST)
    assert (
        shown(
            coder,
            coder.layouts.supervised({"instruction": "Hi", "reasoning": "Hm", "output": "Yo"}),
        )
        == expected
    )


# Tools


@pytest.mark.parametrize(
    "source",
    [ENCODES, TAKES_BOTH, CONCATENATES, PRINTS, BRACKETS],
    ids=["json", "both", "plus", "print", "brackets"],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_arguments_are_encoded_once(source, as_text):
    text = '{"city": "Zürich \\"HB\\"", "days": [1, 2.5], "unit": null, "code": "{\\"a\\": 1}"}'
    turn = calling(text if as_text else json.loads(text))
    assert learned(source, USER, turn) == [f"{ASKED}[<|call|>wx {text}<|end|>]"]


def test_arguments_are_encoded_once_by_a_template_that_needs_a_system_message():
    source = (
        "{% if messages[0].role != 'system' %}{{ raise_exception('No system') }}{% endif %}"
        + ENCODES
    )
    assert learned(source, USER, calling(PARIS), system="Be") == [
        f"(system)Be<|end|>{ASKED}[<|call|>wx {PARIS}<|end|>]"
    ]


def test_a_template_that_takes_text_gets_the_arguments_letter_for_letter():
    assert learned(TAKES_BOTH, USER, calling('{"x":1.50}')) == [
        f'{ASKED}[<|call|>wx {{"x":1.50}}<|end|>]'
    ]


SCHEMA = {"name": "wx", "parameters": {"city": "text"}}
CALL = {"name": "wx", "arguments": {"city": "Paris"}}


@pytest.mark.parametrize(
    "record",
    [
        {
            "tools": json.dumps([SCHEMA]),
            "conversations": [
                {"from": "human", "value": "Hi"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": '{"sky": "blue"}'},
                {"from": "gpt", "value": "Yo"},
            ],
        },
        {
            "functions": [SCHEMA],
            "messages": [
                USER,
                {"role": "assistant", "function_call": {"name": "wx", "arguments": PARIS}},
                {"role": "function", "name": "wx", "content": {"sky": "blue"}},
                ANSWER,
            ],
        },
    ],
    ids=["ShareGPT", "OpenAI's functions"],
)
def test_other_spellings_of_tool_use(record):
    coder = encoder(ENCODES)
    assert shown(coder, coder.layouts.supervised(record)) == [
        f"{json.dumps(SCHEMA)}{ASKED}[<|call|>wx {PARIS}<|end|>]"
        f'(tool){{"sky": "blue"}}<|end|>(assistant)[Yo<|end|>]'
    ]


def test_sharegpts_words_and_calls_are_one_turn():
    calls = [
        {"from": "function_call", "value": json.dumps(value)} for value in (CALL, [CALL, CALL])
    ]
    assert learned(ENCODES, USER, ANSWER, *calls) == [
        f"{ASKED}[Yo{f'<|call|>wx {PARIS}' * 3}<|end|>]"
    ]


def test_results_follow_the_order_of_their_calls_unless_the_template_writes_ids():
    results = [
        {"role": "tool", "tool_call_id": f"call{number}", "content": f"R{number}"}
        for number in (1, 0)
    ]
    messages = [USER, calling({"n": 0}, {"n": 1}), *results, ANSWER]
    assert "(tool)R0<|end|>(tool)R1<|end|>" in learned(ENCODES, *messages)[0]
    with_ids = ENCODES.replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
    assert "(tool)call1R1<|end|>(tool)call0R0<|end|>" in learned(with_ids, *messages)[0]


def test_tools_that_the_system_message_lists_need_no_place_in_the_template():
    [text] = learned(TEMPLATE, USER, ANSWER, system=json.dumps(SCHEMA), tools=[SCHEMA])
    assert text.count("wx") == 1 and text.endswith("[Yo<|end|>]")


# What else a template is given


def test_names_documents_and_variables_reach_the_template_in_training_and_in_predictions():
    head = "{{ mood }}{% if enable_thinking is false %}!{% endif %}"
    head += "{% for d in documents %}{{ d.text }}{% endfor %}"
    coder = encoder(template("{{ m.name }}{{ m.content }}", head=head))
    record = {"messages": [{**USER, "name": "Ada:"}, ANSWER], "documents": [{"text": "Doc"}]}
    record |= {"chat_template_kwargs": {"mood": "Glad"}, "enable_thinking": "False"}
    prompt = "Glad!Doc(user)Ada:Hi<|end|>(assistant)"
    assert shown(coder, coder.layouts.supervised(record)) == [f"{prompt}[Yo<|end|>]"]
    assert shown(coder, [coder.layouts.prompt(record, "chat")]) == [prompt]


def only(roles):
    return template("{% if m.role in " + repr(roles) + " %}{{ m.content }}{% endif %}")


def test_a_developer_is_the_system_to_a_template_that_knows_none():
    messages = [{"role": "developer", "content": "Be"}, USER, ANSWER]
    assert learned(only(["system", "user", "assistant"]), *messages) == [
        f"(system)Be<|end|>{ASKED}[Yo<|end|>]"
    ]


@pytest.mark.parametrize(
    ("source", "messages", "fields", "message"),
    [
        (
            TEMPLATE,
            [USER, calling(PARIS)],
            {},
            "leaves out the call of the tool wx. Use a model or a solver.chat_t",
        ),
        (
            TEMPLATE,
            [USER, {**calling(PARIS), "weight": 0}, USER, ANSWER],
            {},
            "leaves out the call of the tool wx",
        ),
        (
            TEMPLATE,
            [USER, {**calling({}, name="Yo"), "content": "Yo"}],
            {},
            "leaves out the call of the tool Yo",
        ),
        (
            TEMPLATE,
            [USER, ANSWER],
            {"tools": [SCHEMA]},
            r"leaves out its 'tools'.*ignore=\[tools\]",
        ),
        (TEMPLATE, [USER, {**ANSWER, "thinking": "Hm"}], {}, "leaves out the reasoning 'Hm'"),
        (
            with_calls(""),
            [USER, calling({"city": "Paris"})],
            {},
            "leaves out all or part of the call of wx",
        ),
        (
            ENCODES.replace(
                "or [] %}{% set", "or [] %}{% if not loop.first %}{% break %}{% endif %}{% set"
            ),
            [USER, calling(PARIS, PARIS)],
            {},
            "leaves out the call of the tool wx",
        ),
        (
            only(["user", "assistant"]),
            [USER, ANSWER],
            {"system": "user"},
            "leaves out the system's message 'user'",
        ),
        (
            only(["user", "assistant"]),
            [USER, {"role": "tool", "content": "Hi"}, ANSWER],
            {},
            "the tool's message",
        ),
        (
            template("{{ m.content.replace('Yo', '') }}"),
            [USER, ANSWER],
            {},
            "all or part of the answer 'Yo'",
        ),
        (
            DROPS_THOUGHTS,
            [{**USER, "content": "Is </think> a tag?"}, ANSWER],
            {},
            "the user's message 'Is </think>",
        ),
        (
            ENCODES,
            [USER, calling('{"city": ')],
            {},
            "'arguments' of its call of wx is the text .*not valid JSON",
        ),
        (ENCODES, [USER, calling(json.dumps(PARIS))], {}, "must be a JSON object, encoded once"),
        (
            ENCODES,
            [USER, {"from": "function_call", "value": "wx()"}],
            {},
            "tool call of message 2 is the text",
        ),
        (
            ENCODES,
            [USER, {**ANSWER, "tool_calls": [{"name": "", "arguments": {}}]}],
            {},
            "must have a 'name'",
        ),
        (
            template("{{ m.content }}{{ 1 / 0 }}"),
            [USER, ANSWER],
            {},
            "template refuses it: division by zero",
        ),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_what_a_template_cannot_write_is_refused(source, messages, fields, message):
    with pytest.raises(BadRecord, match=message):
        learned(source, *messages, **fields)


def test_a_chat_is_checked_although_others_have_passed():
    coder = encoder(only(["user", "assistant"]))
    coder.layouts.supervised({"messages": [USER, ANSWER], "system": ""})
    for _ in range(2):
        with pytest.raises(BadRecord, match="leaves out the system's message"):
            coder.layouts.supervised({"messages": [USER, ANSWER], "system": "Be"})
    with pytest.raises(BadRecord, match="leaves out the system's message"):
        coder.layouts.prompt({"messages": [USER], "system": "Be"}, "chat")


# Types of files

USES = [
    (
        {"name": "wx", "parameters": {"city": {"type": "string"}}},
        {"city": "Paris", "near": {"river": "Seine"}},
    ),
    (
        {"name": "add", "parameters": {"terms": {"type": "array"}}},
        {"near": {"km": 3}, "terms": [1, 2]},
    ),
    ({"name": "now"}, {}),
    ({"name": "take", "parameters": {"properties": {"size": {"type": "integer"}}}}, {"size": 3}),
    ({"name": "scale", "parameters": {"properties": {"size": {"type": "number"}}}}, {"size": 2.5}),
]
RECORDS = [
    {
        "tools": [{"type": "function", "function": tool}],
        "messages": [USER, calling(arguments, name=tool["name"])],
    }
    for tool, arguments in USES
]


def write_table(path, records):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(
            file, list(records[0]), delimiter="\t" if path.suffix == ".tsv" else ","
        )
        writer.writeheader()
        writer.writerows(
            {name: json.dumps(value) for name, value in record.items()} for record in records
        )


def write_parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


def write_json_columns(path, records):
    """As `datasets` stores values of mixed types."""
    cells = {
        name: [[json.dumps(member) for member in record[name]] for record in records]
        for name in records[0]
    }
    texts = {name: pyarrow.array(column) for name, column in cells.items()}
    columns = {name: column.cast(pyarrow.list_(pyarrow.json_())) for name, column in texts.items()}
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def read(path):
    problems = Problems()
    values = [record.value for record in read_records(path, problems)]
    problems.check()
    return values


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.jsonl", write_records),
        ("a.json", lambda path, records: path.write_text(json.dumps(records, indent=2))),
        ("a.csv", write_table),
        ("a.tsv", write_table),
        ("a.parquet", write_parquet),
        ("json.parquet", write_json_columns),
    ],
)
def test_tools_and_arguments_arrive_as_written_in_every_type_of_file(tmp_path, name, write):
    coder = encoder(ENCODES)
    write(tmp_path / name, RECORDS)
    assert [shown(coder, coder.layouts.supervised(record)) for record in read(tmp_path / name)] == [
        [f"{json.dumps(tool)}{ASKED}[<|call|>{tool['name']} {json.dumps(arguments)}<|end|>]"]
        for tool, arguments in USES
    ]


def test_a_parquet_map_is_a_mapping_and_keeps_its_nulls(tmp_path):
    kind = pyarrow.map_(pyarrow.string(), pyarrow.string())
    column = pyarrow.array([[("city", "Paris"), ("unit", None)]], kind)
    pyarrow.parquet.write_table(pyarrow.table({"arguments": column}), tmp_path / "a.parquet")
    [row] = read(tmp_path / "a.parquet")
    assert '{"city": "Paris", "unit": null}' in learned(ENCODES, USER, calling(row["arguments"]))[0]


def test_what_parquet_does_not_hold_as_written_is_refused(tmp_path):
    write_parquet(
        tmp_path / "a.parquet",
        [{"messages": [USER, calling({"day": datetime.datetime(2024, 5, 1)})]}],
    )
    with pytest.raises(BadRecord, match=r"a datetime in a tool call of message 2.*as JSON text"):
        encoder(ENCODES).layouts.supervised(read(tmp_path / "a.parquet")[0])
    broken = pyarrow.array(["{"]).cast(pyarrow.json_())
    pyarrow.parquet.write_table(pyarrow.table({"messages": broken}), tmp_path / "b.parquet")
    with pytest.raises(UsageError, match=r"b\.parquet, row 1: it is not valid JSON"):
        read(tmp_path / "b.parquet")


def test_messages_in_a_csv_cell_are_not_learned_as_text(tmp_path):
    coder, pair = (
        encoder(ENCODES),
        {"prompt": [USER], "chosen": [ANSWER], "rejected": [calling({})]},
    )
    write_table(tmp_path / "a.csv", [pair])
    assert shown(coder, coder.layouts.preferred(read(tmp_path / "a.csv")[0])) == [
        f"{ASKED}[Yo<|end|>]",
        f"{ASKED}[<|call|>wx {{}}<|end|>]",
    ]
    (tmp_path / "pandas.csv").write_text(f'prompt,completion\n"{[USER]}","{[ANSWER]}"\n')
    with pytest.raises(BadRecord, match=r"is the text .*Write it as JSON"):
        coder.layouts.supervised(read(tmp_path / "pandas.csv")[0])
