"""`orch completion`."""

from typing import Annotated

from typer import Argument

from ..app import command


@command()
def completion(
    shell: Annotated[str, Argument(metavar="bash|zsh|fish", help="Your shell.")],
) -> None:
    """Print the script that makes Tab complete commands, flags, grids and signatures.

    \b
    orch completion bash > ~/.orch.bash && echo '. ~/.orch.bash' >> ~/.bashrc
    orch completion zsh > ~/.orch.zsh && echo '. ~/.orch.zsh' >> ~/.zshrc
    orch completion fish > ~/.config/fish/completions/orch.fish
    """
    from ..shells.protocol import script

    print(script(shell), end="")
