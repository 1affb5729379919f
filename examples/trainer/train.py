"""Teach a tiny GPT-2 to count in steps, with the Hugging Face Trainer. It downloads nothing.

python train.py --lr 0.003 --output_dir runs/first
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

VOCABULARY, LENGTH = 32, 16


def progressions(samples: int) -> list[dict[str, torch.Tensor]]:
    """Sequences such as 4, 7, 10, 13, which wrap around at the end of the vocabulary."""
    starts, strides = torch.randint(VOCABULARY, (samples, 1)), torch.randint(1, 4, (samples, 1))
    tokens = (starts + strides * torch.arange(LENGTH)) % VOCABULARY
    return [{"input_ids": row, "labels": row} for row in tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output_dir", default="runs/latest")
    args = parser.parse_args()

    set_seed(args.seed)
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LENGTH,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    trainer = Trainer(
        model=GPT2LMHeadModel(config),
        args=TrainingArguments(
            output_dir=args.output_dir,
            learning_rate=args.lr,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=16,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            logging_steps=4,
            disable_tqdm=True,
            seed=args.seed,
        ),
        train_dataset=progressions(args.samples),
        eval_dataset=progressions(32),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
