# Completion of orch for fish, from `orch completion fish`.
function __orch_complete
    set -l words (commandline --current-process --tokenize --cut-at-cursor)
    set -l typed (commandline --current-token --cut-at-cursor)
    set -l word (string unescape -- "$typed")
    set -l program (string replace --regex -- '^~/' "$HOME/" $words[1])
    command --query -- $program; or set program orch
    command --query -- $program; or return
    set -l lines (command $program __complete fish $words[2..] "$word" 2>/dev/null </dev/null)
    switch "$lines[1]"
        case files folders
            # What fish offers for a command that it doesn't know is files.
            complete --do-complete "__orch_files $typed"
        case words described
            printf '%s\n' $lines[2..]
    end
end
complete --command orch --erase
complete --command orch --no-files --arguments '(__orch_complete)'
