# Sourced. Copies the source to $copy, inside $top, which goes at the end.
# Some tests run our commands under other accounts, which must be able to read code and Python.
umask 022
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT
copy=$top/gramway
mkdir "$copy"
cd "$(dirname "${BASH_SOURCE[0]}")/.."
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$copy"
chmod -R a+rX "$top"
cd "$copy"
git init -q
