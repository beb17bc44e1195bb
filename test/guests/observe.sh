#!/bin/sh
# Prints how the container was set up, as its process sees it, with one fact on each line.
# It runs in busybox, under runc and under wasmlsm.

echo "id $(id)"
echo "cwd $(pwd -P) $(stat -c '%a %u:%g' /proc/$$/cwd/ 2>/dev/null)"
echo "umask $(umask)"
echo "names $(hostname) $(cat /proc/sys/kernel/domainname) $(uname -m)"
echo "oom_score_adj $(cat /proc/$$/oom_score_adj)"
echo "loopback $(cat /sys/class/net/lo/flags 2>/dev/null)"
[ -t 0 ] && echo "terminal $(tty) $(stat -L -c '%a %u:%g' /proc/$$/fd/0)"
tr '\0' '\n' </proc/$$/environ | awk '{ print "env", NR, $0 }'
grep -E '^(Cap|Groups|NoNewPrivs|Seccomp:|SigIgn|SigBlk|Cpus_allowed_list|Mems_allowed_list)' /proc/self/status |
    sed 's/^/status /'
sed 's/^/limit /' /proc/$$/limits
sed 's/^/uid_map /' /proc/$$/uid_map
sed 's/^/gid_map /' /proc/$$/gid_map
sed 's/^/time_offset /' /proc/$$/timens_offsets
sed 's/^[0-9]*:/cgroup /' /proc/$$/cgroup
for kind in cgroup ipc mnt net pid time user uts; do echo "namespace $(readlink /proc/$$/ns/$kind)"; done
# The shell keeps this script open as descriptor 10.
for descriptor in /proc/"$$"/fd/*; do [ -e "$descriptor" ] && echo "descriptor ${descriptor##*/}"; done

# If several mounts have the same mount point, only the last one is visible.
awk '{
    propagation = "private"
    for (at = 7; $at != "-"; at++) { sub(/:.*/, "", $at); propagation = (at == 7 ? "" : propagation ",") $at }
    line[$5] = "mount " $5 " " $(at + 1) " " $6 "\npropagation " $5 " " propagation
} END { for (place in line) print line[place] }' /proc/$$/mountinfo
[ -e /dev/kmsg ] || stat -c 'device %N %A %u:%g %t:%T' /dev/* /dev/.[a-z]* 2>/dev/null

# Each argument is another command. Its output and exit status are printed.
for command; do
    { sh -c "$command" 2>&1; echo "status $?"; } | while read -r line; do echo "run $command: $line"; done
done
