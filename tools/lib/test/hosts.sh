# shellcheck shell=bash disable=SC2154 # tools/test sets the rest.
# Runs a Rust test executable on a host that has what its tests need: this one, or the lab.

# needs SUITE TEST: prints what a test needs of its host. Linux takes hardware KVM, and the probe any.
needs() {
    case $1/$2 in
    # These start a lab by themselves, as a user's commands would.
    cli/linux::* | network/lab::* | store/linux::* | store/*transparent_huge_pages*) echo nothing ;;
    # The lab has cgroup v2, whatever this host has.
    jail/*linux::* | jail/cgroups::*) echo linux+root ;;
    jail/* | gateway/* | probe/*block_device | probe/taken_over::* | probe/*fails_after_its_answer* | cli/*another_user*) echo kvm+root ;;
    linux/* | network/linux::* | store/*on_linux*) echo linux ;;
    cli/* | images/library::* | network/* | probe/* | store/* | vmm/vm/* | snapshot/*its_handler*) echo kvm ;;
    *) echo nothing ;;
    esac
}

# is_slow_in_lab SUITE TEST: these go far past a limit, so fewer rounds would show nothing. In the lab,
# store/lazy::branches_of_one_trunk_open_each_of_its_files_once counts the store's descriptors.
is_slow_in_lab() {
    [[ $1/$2 == store/lazy::@(a_long_chain_of_large_layers|more_can_be_paged_in)* ]]
}

# Prints `lab`, `root` or `here`, for a need.
host_for() {
    case $1 in
    linux*) if $lab_needed; then echo lab && return; fi ;;
    kvm+root) if [[ ! -c /dev/kvm ]]; then echo lab && return; fi ;;
    kvm) if ! has_kvm; then echo lab && return; fi ;;
    esac
    if [[ $1 == *root ]]; then echo root; else echo here; fi
}

# Each of these takes EXECUTABLE OPTION... -- TEST...
run_here() { "$@"; }

run_root() { as_root env "COPPICE_HOME=$COPPICE_HOME" "COPPICE_TIME_SCALE=${COPPICE_TIME_SCALE:-1}" "$@"; }

# The emulator can die under a suite. The tests that had no verdict by then run in a new lab. A test
# that has failed never runs again.
run_lab() {
    local log=$scratch/lab-suite.$BASHPID.log command=("$checkout/tools/lib/test/keep-open") left status
    local -x COPPICE_TIME_SCALE=${COPPICE_TIME_SCALE:-10} RUST_TEST_THREADS=${RUST_TEST_THREADS:-2}
    $long || local -x COPPICE_TEST_SHORTENED=$COPPICE_HOME/shortened
    while [[ $1 != -- ]]; do
        command+=("$1")
        shift
    done
    left=("${@:2}")
    for _ in 1 2 3; do
        ((${#left[@]})) || return 0
        status=0
        "$checkout/tools/lab" run -- "${command[@]}" -- "${left[@]}" | tee -- "$log" || status=$?
        [[ $status == 255 && -d $scratch && ! -e $scratch/over ]] || return "$status"
        say "the lab went away. Its console ends:"
        tail -n 30 -- "$COPPICE_HOME/lab/console.log" >&2
        ! grep -q ' \.\.\. FAILED' -- "$log" || return 1
        mapfile -t left < <(printf '%s\n' "${left[@]}" | grep -vxFf <(sed -nE 's/^test (.*) \.\.\. ok.*/\1/p' -- "$log"))
    done
    return 1
}
