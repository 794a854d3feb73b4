#!/bin/sh
# It stands first on a check's PATH as node, cargo and go, and hands their test commands to shim.py.
bin=${0%/*} name=${0##*/}
set -f
IFS=:
for folder in $PATH; do
    [ "$folder" != "$bin" ] && [ -f "$folder/$name" ] && [ -x "$folder/$name" ] && real=$folder/$name && break
done
unset IFS
[ "$real" ] || { echo "$name: command not found" >&2; exit 127; }
case $name:$NODE_OPTIONS in
    *node.cjs*) ;;
    node:*) export NODE_OPTIONS="$NODE_OPTIONS --require \"${bin%/*}/node.cjs\"" ;;  # a script has replaced it
esac
case "$LOOPWARDEN_IN_TEST$PYTEST_CURRENT_TEST$name: $* " in
    node:*" --test "* | cargo:*" test "* | cargo:*" t "* | go:*" test "*)
        exec "${bin%/*}/python" -I -S "${bin%/*}/shim.py" "$real" "$@" ;;
esac
exec "$real" "$@"
