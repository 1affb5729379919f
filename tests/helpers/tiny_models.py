"""Hugging Face models that are small enough to train in a moment, and data for them."""

import functools
import itertools
import json

from support import REPOSITORY

from orchestrator.recipes.hf.encoding import Encoder, ids_of
from orchestrator.recipes.hf.options import TuningOptions

DATA = REPOSITORY / "examples" / "data"
TEMPLATE = (
    "<s>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


@functools.cache
def _rules():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    rules = Tokenizer(models.BPE())
    rules.pre_tokenizer, rules.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    texts = [
        text
        for line in (DATA / "dpo.jsonl").read_text().splitlines()
        for text in json.loads(line).values()
    ]
    special, alphabet = ["<s>", "</s>", "<|end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    rules.train_from_iterator(texts, trainer)
    rules.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return rules


def tokenizer(template=TEMPLATE, added=()):
    from transformers import PreTrainedTokenizerFast

    made = PreTrainedTokenizerFast(
        tokenizer_object=_rules(), bos_token="<s>", eos_token="</s>", chat_template=template
    )
    made.add_tokens(list(added), special_tokens=True)
    return made


def encoder(template=TEMPLATE, added=(), stops=(), **options):
    """For a tokenizer with the `added` special tokens, of a model that stops at `stops` too."""
    words = tokenizer(template, added)
    return Encoder(words, TuningOptions(**options), None, words.convert_tokens_to_ids(list(stops)))


def shown(coder, samples):
    """The text of each sample, with brackets around what counts."""
    texts = []
    for tokens in coder.encode(samples):
        runs = [
            (counts, ids_of(list(run)))
            for counts, run in itertools.groupby(tokens, lambda token: token >= 0)
        ]
        texts.append(
            "".join(
                ("[{}]" if counts else "{}").format(coder.tokenizer.decode(ids))
                for counts, ids in runs
            )
        )
    return texts


def save_model(folder, seed=0, family="llama", layers=2):
    import torch
    import transformers

    words = tokenizer()
    shape = {
        "vocab_size": len(words),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "tie_word_embeddings": True,
    }
    shape |= {
        "hidden_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": 160,
    }
    shape |= {"intermediate_size": 48} if family == "llama" else {}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
