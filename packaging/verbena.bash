# Completion for verbena. The words come from its own --help.
# shellcheck shell=bash

_verbena() {
  local verbena=$1 word=$2 previous=$3 help words index
  for ((index = 2; index < COMP_CWORD; index++)); do
    [[ ${COMP_WORDS[index]} == -- ]] || continue
    # What follows is a command line of its own. The helper is bash-completion's.
    if declare -F _command_offset >/dev/null; then _command_offset $((index + 1)); fi
    return
  done

  if ((COMP_CWORD == 1)); then
    words="--help --version $("$verbena" --help | sed -n 's/^  \([a-z]\+\) .*/\1/p')"
  else
    help=$("$verbena" "${COMP_WORDS[1]}" --help 2>/dev/null)
    if [[ $word == -* ]]; then
      words=$(grep -o -- '--[a-z][a-z-]*' <<<"$help")
    elif [[ $previous == --netdev ]]; then
      words=$(ls /sys/class/net)
    else
      words=$(awk -v option="$previous" '$1 == option && gsub(/[|,]/, " ", $2) { print $2 }' <<<"$help")
    fi
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -o default -F _verbena verbena
