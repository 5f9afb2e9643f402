# For the labs that need a newer program than Debian 12 has. Source this file.
#
#   unpack_debian13 FOLDER PACKAGE...   unpack Debian 13's packages and their libraries; nothing is installed
#   relink FOLDER FILE...               make those of the files that are programs use the libraries in FOLDER

unpack_debian13() {  # apt gets a state of its own, so the machine's package lists stay as they are
  local root=$1 apt=$1/apt mirror file; shift
  rm -rf "$root"
  mkdir -p "$apt"/{lists/partial,archives/partial,none} "$root/bin"
  touch "$apt/status"
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?run apt-get update} trixie main" >"$apt/sources.list"
  local options=(-qq -o Dir::Etc::SourceList="$apt/sources.list" -o Dir::Etc::SourceParts="$apt/none"
    -o Dir::State::Lists="$apt/lists" -o Dir::State::status="$apt/status" -o Dir::Cache="$apt")
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install --download-only --no-install-recommends "$@"
  for file in "$apt"/archives/*.deb; do dpkg -x "$file" "$root"; done
  rm -rf "$apt"
}

relink() {
  local root=$1 loader file; shift
  loader=$(echo "$root"/usr/lib/*/ld-linux*.so.?)
  for file; do
    [[ -L $file ]] || ! patchelf --print-interpreter "$file" &>/dev/null ||
      patchelf --set-interpreter "$loader" --force-rpath --set-rpath "$root/usr/lib:${loader%/*}:${loader%/*}/slurm-wlm" "$file"
  done
}
