#compdef orch
# Completion of orch for zsh, from `orch completion zsh`.
_orch() {
    local program=${${(Q)words[1]}/#\~\//$HOME/}
    local -a lines described
    whence -p -- "$program" >/dev/null || program=orch
    lines=("${(@f)$(command "$program" __complete zsh "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null </dev/null)}")
    [[ $PREFIX == --*=* ]] && compset -P 1 '*='
    described=("${(@)lines[2,-1]}")
    case $lines[1] in
        files) _files ;;
        folders) _files -/ ;;
        words) compadd -a described ;;
        described) _describe orch described ;;
        *) return 1 ;;
    esac
}
if [[ ${funcstack[1]-} == _orch ]]; then
    _orch "$@"
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i }
    compdef _orch orch
fi
