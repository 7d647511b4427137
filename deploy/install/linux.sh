# shellcheck shell=bash
# A service on Linux: a user of its own, and a systemd unit.

# shellcheck source=deploy/install/engine.sh
. "$release/deploy/install/engine.sh"
# shellcheck source=deploy/install/image.sh
. "$release/deploy/install/image.sh"

DEFAULT_EXECUTOR=docker
USERNS_RESTRICTION=/proc/sys/kernel/apparmor_restrict_unprivileged_userns

prepare_system() {
  account=muster
  [ "$role" = node ] || account=muster-hub
  program=/usr/local/bin/muster unit=muster-$role.service choices_file=/etc/muster/$role.choices
  hub_program=/usr/local/libexec/muster-hub state=/var/lib/$account/state
  PATH=$PATH:/usr/sbin:/sbin
  [ -z "$dry_run" ] || return 0
  step "take charge of this machine" "run it as root, with sudo"
  [ "$(id -u)" = 0 ] || fail "it installs packages and a service, which $(id -un) may not"
  exec 9>/run/muster-bootstrap.lock
  flock --nonblock 9 || fail "another bootstrap.sh is running" "wait for that one to end"
}

check_system() {
  [ "$role:$executor" != node:docker ] || check_engine
  step "look for systemd" "run \`muster $role serve\` under this machine's own service manager, or see deploy/container"
  if [ ! -d /run/systemd/system ]; then
    [ -n "$dry_run" ] || fail "systemd does not run here"
    say "  would fail: systemd does not run here"
  fi
}

as_service() { # COMMAND...
  (cd / && HOME=/var/lib/$account MUSTER_HOME=$state exec setpriv --reuid "$account" --regid "$account" \
    --init-groups "$@" 9>&-)
}

make_account() {
  local home=/var/lib/$account
  step "make the user $account" "do as the line above says"
  if id "$account" >/dev/null 2>&1; then
    [ "$(getent passwd "$account" | cut -d: -f6)" = "$home" ] ||
      fail "a user of that name has another home than $home" "rename that user"
  else
    change useradd --system --user-group --home-dir "$home" --no-create-home --shell /usr/sbin/nologin "$account"
  fi
  change install -d -m 700 -o "$account" -g "$account" "$home"
  change as_service mkdir -p "$state" "$home/.local/share"
  # The default MUSTER_HOME leads there, so that `sudo -Hu` is all that a command needs.
  change as_service ln -sfn "$state" "$home/.local/share/muster"
}

apt_get() { # ARGUMENT...
  DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get -q -o DPkg::Lock::Timeout=600 "$@" 9>&-
}

update_packages() {
  # One broken source is not a reason to stop: what is needed may come from another.
  change apt_get update >&2 || say "warning: apt could not update all of its sources"
}

allow_user_namespaces() {
  [ "$(cat "$USERNS_RESTRICTION" 2>/dev/null)" = 1 ] || return 0
  step "let the host sandbox have its user namespaces" "install the apparmor package, version 4 or later"
  change install -m 644 "$release/deploy/apparmor/muster" /etc/apparmor.d/muster
  change apparmor_parser --replace /etc/apparmor.d/muster
}

provide_dependencies() {
  case $role:$executor in
    node:docker)
      provide_engine
      provide_image
      ;;
    node:host) allow_user_namespaces ;;
    hub:*)
      ! has git || return 0
      step "install git, with which the hub fetches and publishes" "install git, and run this again"
      has apt-get || fail "this machine has no apt"
      update_packages
      change apt_get install --yes --no-remove --no-install-recommends git ca-certificates >&2
      ;;
  esac
}

print_variable() { printf "%s='%s'\n" "$1" "$2"; }

plan_service_files() {
  plan_file "/etc/systemd/system/$unit" 644 <"$release/deploy/systemd/$unit"
  for_service_variables print_variable >"$work/variables"
  plan_file "/etc/muster/$role.env" 600 <"$work/variables"
  [ "$role" = node ] || return 0
  {
    echo "# Written by bootstrap.sh. The engine's socket is as good as root, so only a node that uses it gets it."
    [ "$executor" = host ] || printf '[Service]\nSupplementaryGroups=%s\n' "$socket_group"
  } >"$work/engine.conf"
  plan_file "/etc/systemd/system/$unit.d/engine.conf" 644 <"$work/engine.conf"
}

is_service_running() {
  case $(systemctl is-active "$unit") in
    active | activating) ;;
    *) return 1 ;;
  esac
}

has_service_died() { ! systemctl is-active --quiet "$unit"; }

stop_service() {
  [ ! -e "/etc/systemd/system/$unit" ] || systemctl stop "$unit"
}

start_service() {
  change systemctl daemon-reload && change systemctl enable --quiet --now "$unit"
}

disable_service() { systemctl disable --quiet "$unit"; }

show_log() { journalctl --no-pager --output cat --lines 8 --unit "$unit" >&2 || true; }
log_hint() { echo "journalctl -u ${unit%.service}"; }
command_hint() { echo "sudo -Hu $account muster"; }
path_hint() { echo "under /usr or /opt, with a link in /usr/local/bin"; }
last_word() { :; }
