#!/bin/sh
# It stands first on a check's PATH in place of each runner.
# It puts back our hook where a script has replaced the variable, and hands some commands to shim.py.
bin=${0%/*} name=${0##*/}
set -f
IFS=:
for folder in $PATH; do
    [ "$folder" != "$bin" ] && [ -f "$folder/$name" ] && [ -x "$folder/$name" ] && real=$folder/$name && break
done
unset IFS
[ "$real" ] || { echo "$name: command not found" >&2; exit 127; }
case "$LOOPWARDEN_IN_TEST$name:$NODE_OPTIONS:$PYTHONPATH:" in
    node:*node.cjs* | py*":${bin%/*}:"*) ;;
    node:*) export NODE_OPTIONS="$NODE_OPTIONS --require \"${bin%/*}/node.cjs\"" ;;
    py*) export PYTHONPATH="${bin%/*}${PYTHONPATH:+:$PYTHONPATH}" ;;
esac
case "$LOOPWARDEN_IN_TEST$PYTEST_CURRENT_TEST$name: $* " in
    node:*" --test "* | cargo:*" test "* | cargo:*" t "* | go:*" test "*)
        exec "${bin%/*}/python" -I -S "${bin%/*}/shim.py" "$real" "$@" ;;
esac
exec "$real" "$@"
