"""Shell completion. The scripts hand the line back to the command, so they never go stale.

tyro's own scripts complete no positional argument, and most of ours are recipes and files.
"""

import shlex
from dataclasses import dataclass
from typing import Literal

from halfstep.commands.shared.command import Command, Invocation
from halfstep.runtime.flags import argument, flag

# Each gets a line for each word, with a tab and its meaning, or status 1 where a file belongs.
_SCRIPTS = {
    "bash": r"""
_halfstep() {
    local found word
    COMPREPLY=()
    found=$("${1/#\~/$HOME}" completion bash --line "${COMP_LINE:0:COMP_POINT}" 2>/dev/null) ||
        return 0
    while IFS=$'\t' read -r word _; do
        [[ $word ]] && COMPREPLY+=("$word")
    done <<<"$found"
    compopt +o default 2>/dev/null || true  # macOS's bash has no compopt
}
complete -o default -F _halfstep halfstep
""",
    "zsh": r"""
#compdef halfstep
_halfstep() {
    local found line="${words[1,CURRENT-1]} $PREFIX"
    local -a described
    compset -P '--[^=]#='
    if found=$(${(Q)${words[1]/#\~/$HOME}} completion zsh --line $line 2>/dev/null); then
        described=(${${${(f)found}/$'\t'/:}%:})
        _describe halfstep described
    else
        _files
    fi
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _halfstep "$@"
else
    compdef _halfstep halfstep
fi
""",
    "fish": r"""
function __halfstep_complete
    set -l program (string replace -r '^~' $HOME -- (commandline -opc)[1])
    set -l line (commandline -pc | string join ' ')
    set -l flag (commandline -ct | string match -r -- '^--[^=]*=|^')
    if set -l found ($program completion fish --line "$line" 2>/dev/null)
        string join \n -- "$flag"$found
    else
        set -l typed (commandline -ct | string replace -r -- '^--[^=]*=' '')
        string join \n -- "$flag"(__fish_complete_path "$typed")
    end
end
complete --command halfstep --no-files --arguments '(__halfstep_complete)'
""",
}


@dataclass(frozen=True, kw_only=True)
class Completion(Command):
    """Print a script that completes commands and flags in a shell.

    For bash or zsh, add to its rc file: eval "$(halfstep completion SHELL)". For fish, add to
    config.fish: halfstep completion fish | source
    """

    name = "completion"

    shell: Literal["bash", "zsh", "fish"] = argument("SHELL", help="bash, zsh or fish.")
    line: str | None = flag(
        None, help="What the script asks: print the words that can end this command line."
    )

    def run(self, invocation: Invocation) -> None:
        """Print the shell's script, or answer that script."""
        from halfstep.cli.main import COMMANDS
        from halfstep.cli.suggestions import suggest

        if self.line is None:
            print(_SCRIPTS[self.shell].strip())
            return
        suggestions = suggest(COMMANDS, _words(self.line)[1:])
        if suggestions is None:
            raise SystemExit(1)
        for word, meaning in suggestions.items():
            print(f"{word}\t{meaning}")


def _words(line: str) -> list[str]:
    """Split a line whose last word is being typed, and may be empty or lack its closing quote."""
    for closing in ("", '"', "'"):
        try:
            *whole, last = shlex.split(f"{line}_{closing}")
        except ValueError:
            continue
        return [*whole, last.removesuffix("_")]
    return []
