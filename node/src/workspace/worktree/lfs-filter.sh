#!/bin/sh
# Git's clean and smudge filter for Git LFS files, for a job that has no git-lfs. It keeps objects where git-lfs does.
set -eu
store=${0%/*}
input=$store/input.$$
trap 'rm -f "$input"' EXIT
cat >"$input"
size=$(($(wc -c <"$input")))

place() {
  echo "$store/objects/$(echo "$1" | cut -c1-2)/$(echo "$1" | cut -c3-4)/$1"
}

version='version https://git-lfs.github.com/spec/v1'
pointed=
if [ "$size" -le 1024 ] && head -n 1 "$input" | grep -qF "$version"; then
  pointed=$(sed -n 's/^oid sha256:\([0-9a-f]\{64\}\).*/\1/p' "$input")
fi

if [ "$1" = smudge ] && [ -n "$pointed" ] && [ -f "$(place "$pointed")" ]; then
  cat "$(place "$pointed")"
elif [ "$1" = smudge ] || [ -n "$pointed" ] || [ "$size" = 0 ]; then
  cat "$input"
else
  if command -v sha256sum >/dev/null; then hash=$(sha256sum <"$input"); else hash=$(shasum -a 256 <"$input"); fi
  hash=${hash%% *}
  object=$(place "$hash")
  mkdir -p "${object%/*}"
  mv -f "$input" "$object"
  printf '%s\noid sha256:%s\nsize %s\n' "$version" "$hash" "$size"
fi
