"""What the recipes for Hugging Face models share.

A record's way from a data file to a batch, by module:

1. `fields`, `messages`, `tools`, `prompts` and `transcripts` read it, however the file spells it.
2. `samples` lays it out as pieces of text that the loss counts or doesn't.
3. For a chat, `template` renders it, and `turns` and `marks` check that nothing was left out.
4. `encoding` tokenizes it, `cache` stores the tokens, and `solver` pads them into a batch.

The launcher runs `checks`, so that module and all that it imports need no torch.
"""
