#!/usr/bin/env bash
# Makes this machine a Muster node or hub. This file reads the options and fetches the release; the steps that follow
# come from the release's deploy/install. All of them keep to bash 3.2, which macOS has.

# deploy/release fills in the last two.
VERSION=0.2.0
RELEASE_URL=''
RELEASE_SUMS=''

usage() {
  cat <<END
Installs Muster $VERSION as a service. Run it again to upgrade, or to change an option; jobs go on meanwhile.

Usage: bootstrap.sh [OPTIONS] [TOKEN]   A node. TOKEN is from \`muster token create --role node\`, or - for standard
                                        input. Only the first run needs one
       bootstrap.sh [OPTIONS] --hub     A hub

  --from FILE|URL      The release's tarball, or its folder [default: ${RELEASE_URL:-the folder of this script}]
  --sha256 SUM         Its checksum [default: the one that this script was released with, or else from SHA256SUMS]
  --dry-run            Say what would be done, and change nothing

A node:
  --token-file FILE    Read the token from a file, which keeps it out of process lists
  --name NAME          [default: the host name]
  --owner PERSON       Who may run jobs here if there is no sandbox [default: the admins]
  --hub-address ADDR   Reach the hub here, and not at the addresses in the token
  --executor E         docker or host [default: docker on Linux; macOS has only host]
  --image REF          Run jobs in this image, and build none
  --base REF           Build the agent image on this [default: debian:12]
  --build-arg K=V      For that build. May be repeated
  --docker-socket PATH [default: /var/run/docker.sock]
  --require LIST       The programs that jobs must find, with commas, or none [default: gh,codex]

A hub:
  --listen ADDR        [default: 0.0.0.0:7411]
  --advertise LIST     The addresses to put in tokens, with commas [default: this machine's]

A later run keeps the options from --executor on, unless they are given again.
END
}

say() { printf 'bootstrap: %s\n' "$*" >&2; }

# Names what is under way, and the mend for a failure that has no better one.
step() { # NAME MEND
  current_step=$1 mend=$2
  say "$1"
}

fail() { # CAUSE [MEND]
  cause=$1 mend=${2:-$mend}
  exit 1
}

bad_usage() {
  say "$1; see --help"
  exit 2
}

has() { command -v "$1" >/dev/null 2>&1; }

# Everything that changes the machine goes through this.
change() { # COMMAND...
  if [ -n "$dry_run" ]; then say "  would run: $*"; else "$@"; fi
}

# shellcheck disable=SC2317 # A trap calls it.
finish() {
  local code=$?
  set +e
  trap '' HUP INT PIPE TERM
  if [ "$code" != 0 ] && [ -n "$current_step" ]; then
    if [ -n "$is_switching" ]; then roll_back; fi
    say "FAILED at the step \"$current_step\"${cause:+: $cause}"
    say "to mend it: $mend"
    # Not the code of the command that failed, since 2 means bad usage.
    [ "$code" -gt 128 ] || code=1
  fi
  rm -rf ${work:+"$work"} ${staged:+"$staged"}
  exit "$code"
}

# shellcheck disable=SC2034 # The release's steps use these.
read_options() {
  role=node dry_run='' from='' sha256='' token='' token_file='' name='' owner='' hub_address=''
  executor='' image='' base='' build_args='' socket='' require='' listen='' advertise=''
  local flag value node_flag='' hub_flag=''
  while [ $# -gt 0 ]; do
    flag=${1%%=*}
    case $1 in
      -h | --help) usage && exit ;;
      --hub) role=hub && shift && continue ;;
      --dry-run) dry_run=yes && shift && continue ;;
      --hub=*) bad_usage "--hub installs a hub; a node's way to its hub is --hub-address" ;;
      --*=*) value=${1#*=} && shift ;;
      --*) value=${2:-} && shift && { [ $# = 0 ] || shift; } ;;
      -?*) bad_usage "${flag:0:2} is not an option" ;;
      *)
        # Never repeated in a message, since it may be nearly a secret.
        [ -z "$token" ] || bad_usage "only one token is taken, and every other word needs an option before it"
        token=$1 node_flag="a token" && shift && continue
        ;;
    esac
    case $flag in
      --from) from=$value ;;
      --sha256) sha256=$value ;;
      --listen) listen=$value hub_flag=$flag ;;
      --advertise) advertise=$value hub_flag=$flag ;;
      --token-file) token_file=$value node_flag=$flag ;;
      --name) name=$value node_flag=$flag ;;
      --owner) owner=$value node_flag=$flag ;;
      --hub-address) hub_address=$value node_flag=$flag ;;
      --executor) executor=$value node_flag=$flag ;;
      --image) image=$value node_flag=$flag ;;
      --base) base=$value node_flag=$flag ;;
      --build-arg) build_args="${build_args:+$build_args$'\t'}$value" node_flag=$flag ;;
      --docker-socket) socket=${value#unix://} node_flag=$flag ;;
      --require) require=$value node_flag=$flag ;;
      *) bad_usage "$flag is not an option" ;;
    esac
    case $value in
      '' | -?*) bad_usage "$flag needs a value" ;;
      *[[:cntrl:]]*) bad_usage "the value of $flag holds a control character" ;;
    esac
  done

  [ "$role" = node ] || [ -z "$node_flag" ] || bad_usage "$node_flag is for a node; install the hub, and then the node"
  [ "$role" = hub ] || [ -z "$hub_flag" ] || bad_usage "$hub_flag goes with --hub"
  [ -z "$token" ] || [ -z "$token_file" ] || bad_usage "give a token or --token-file, not both"
  [ -z "$image" ] || [ -z "$base$build_args" ] || bad_usage "--image builds nothing, so it takes no --base or --build-arg"
  case $executor in
    '' | docker | host) ;;
    [Pp]odman*) bad_usage "Muster has no Podman driver: give --executor docker, which installs Docker Engine beside Podman" ;;
    *) bad_usage "--executor is docker or host" ;;
  esac
}

read_token() {
  [ -n "$token$token_file" ] || return 0
  step "read the token" "give the whole of what \`muster token create --role node\` prints"
  if [ "$token" = - ] || [ "$token_file" = - ]; then
    if [ -t 0 ]; then
      read -rsp 'token: ' token && echo >&2
    else
      [ -f "$script" ] || fail "standard input holds this script" "give --token-file, or save the script first"
      token=$(cat)
    fi
  elif [ -n "$token_file" ]; then
    token=$(cat -- "$token_file") || fail "cannot read $token_file" "check the path after --token-file"
  fi
  case $token in
    *muster1_*) ;;
    *) fail "that is not a Muster token, which starts with muster1_" ;;
  esac
}

find_platform() {
  local cpu
  step "look at this machine" "Muster runs on Linux and macOS, on x86_64 and aarch64"
  case $(uname -s) in
    Linux) system=linux ;;
    Darwin) system=macos ;;
    *) fail "it runs $(uname -s)" ;;
  esac
  case $(uname -m) in
    x86_64 | amd64) cpu=x86_64 ;;
    aarch64 | arm64) cpu=aarch64 ;;
    *) fail "its processor is $(uname -m)" ;;
  esac
  release_name=muster-$VERSION-$system-$cpu
}

fetch() { # FILE|URL DESTINATION
  case $1 in
    http://* | https://*)
      if has curl; then
        curl --fail --silent --show-error --location --proto-redir "=https,${1%%:*}" --connect-timeout 30 \
          --output "$2" "$1"
      elif has wget; then
        wget -q -O "$2" "$1"
      else
        fail "neither curl nor wget is installed" "install one, or give --from a file"
      fi
      ;;
    *) cat -- "$1" >"$2" ;;
  esac
}

sum_of() { # FILE
  if has sha256sum; then sha256sum; else shasum -a 256; fi <"$1" | cut -c1-64
}

listed_sum() { # < the lines of a SHA256SUMS
  tr -d '\r' | awk -v file="$release_name.tar.gz" '$2 == file || $2 == "*" file { print $1; exit }'
}

fetch_release() {
  local found tarball=$work/release.tar.gz
  step "fetch Muster $VERSION" "give --from the path or URL of $release_name.tar.gz, which deploy/release makes"
  from=${from:-$RELEASE_URL}
  if [ -z "$from" ]; then
    [ -f "$script" ] || fail "this script does not know where its release is"
    from=$(dirname "$script")
  fi
  case $from in
    *.tar.gz | *.tar.gz\?*) ;;
    *) [ -f "$from" ] || from=${from%/}/$release_name.tar.gz ;;
  esac
  fetch "$from" "$tarball" || fail "the tarball cannot be had"

  step "check the release's SHA-256" "give --sha256 the checksum that came with the release"
  sha256=${sha256:-$(printf '%s\n' "$RELEASE_SUMS" | listed_sum)}
  if [ -z "$sha256" ]; then
    case $from in
      http://*) fail "a checksum that comes over plain HTTP would prove nothing" ;;
      */*) fetch "${from%/*}/SHA256SUMS" "$work/sums" ;;
      *) fetch SHA256SUMS "$work/sums" ;;
    esac || fail "no SHA256SUMS lies beside the tarball"
    sha256=$(listed_sum <"$work/sums")
    [ -n "$sha256" ] || fail "SHA256SUMS does not list $release_name.tar.gz"
  fi
  found=$(sum_of "$tarball")
  [ "$found" = "$(printf %s "$sha256" | tr A-F a-f)" ] ||
    fail "it is $found, and should be $sha256" "fetch the tarball again, and use the bootstrap.sh of the same release"

  step "unpack the release" "use the bootstrap.sh of the tarball's own release, and the tarball for this machine"
  tar -xzof "$tarball" -C "$work" || fail "tar cannot unpack it in $work" "make room there, or set TMPDIR"
  release=$work/$release_name
  [ -f "$release/deploy/install/main.sh" ] || fail "the tarball does not hold $release_name"
}

main() {
  # A trace would show the token.
  set +x -euo pipefail
  umask 022
  current_step='' cause='' mend='' work='' staged='' is_switching=''
  unset token
  read_options "$@"
  trap finish EXIT
  trap 'fail "it was interrupted" "run it again"' HUP INT TERM
  read_token
  exec </dev/null
  find_platform
  work=$(mktemp -d "${TMPDIR:-/tmp}/muster-bootstrap.XXXXXX")
  fetch_release
  # shellcheck source=deploy/install/main.sh
  . "$release/deploy/install/main.sh"
  install_role
}

# In braces, so that a download which is cut short runs nothing.
{
  script=${BASH_SOURCE[0]:-}
  main "$@"
  exit
}
