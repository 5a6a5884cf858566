# Source this in a directory that has a sources.list and lists/partial. With the options in `private`, apt reads those
# sources alone, and touches nothing of the machine's.
private=(
    -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=/nonexistent -o "Dir::State::Lists=$PWD/lists"
    -o Dir::State::Status=/dev/null -o Dir::Cache=/nonexistent -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=
    -o APT::Sandbox::User=root -o Acquire::Retries=3
)
apt-get "${private[@]}" -qq update
