"""`orch eval`, `predict` and `export`, from the request to the result.

`api` builds a `request.ModeRequest` for a `subject`, and has it carried out here or in an attempt
(`attempts`). Either way `runner` then loads the weights, and calls `evaluation`, `prediction` or
`exporting`. Only those four import torch.
"""
