# Completion of orch for bash, from `orch completion bash`.
_orch() {
    local program=${1/#\~\//$HOME/} kind line
    type -P -- "$program" >/dev/null || program=orch
    COMPREPLY=()
    {
        IFS= read -r kind
        while IFS= read -r line; do COMPREPLY+=("$line"); done
    } < <(command "$program" __complete bash "${COMP_TYPE-}" "$2" "${COMP_LINE:0:COMP_POINT}" 2>/dev/null </dev/null)
    case $kind in
        files) compopt -o default 2>/dev/null ;;
        folders) compopt -o dirnames 2>/dev/null ;;
    esac
    return 0
}
complete -F _orch orch
