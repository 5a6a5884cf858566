# Source this in a scratch directory, with the Debian suites as arguments, and APT_TYPE=deb-src for source packages.
# With the options in `private`, apt reads those suites alone, and touches nothing of the machine's.
for suite in "$@"; do
    archive=http://deb.debian.org/debian
    [[ $suite != *-security ]] || archive+=-security
    echo "${APT_TYPE:-deb} [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $archive $suite main"
done >sources.list
mkdir -p lists/partial
private=(
    -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=/nonexistent -o "Dir::State::Lists=$PWD/lists"
    -o Dir::State::Status=/dev/null -o Dir::Cache=/nonexistent -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=
    -o APT::Sandbox::User=root -o Acquire::Retries=3
)
apt-get "${private[@]}" -qq update
