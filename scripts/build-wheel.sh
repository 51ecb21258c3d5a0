#!/bin/sh
# Builds an sdist and, from it, a manylinux wheel, into dist/. `make wheel` puts the tools on PATH.
#
# The host's compiler would tie the wheel to the host's glibc and libstdc++. Zig's clang links
# against any glibc one names, and builds the C++ library in, so no container is needed.
set -eu
glibc=2.28 # RHEL 8; torch's own wheels need no less
machine=$(uname -m)
work=$PWD/build/wheel

# Zig turns off 512-bit registers even in functions that ask for AVX-512. Allowing them leaves the
# baseline as it is: only those functions use them.
#
# Zig's runtime also lacks __cpu_model, which __builtin_cpu_supports reads. The host compiler's
# static runtime has it, in an object that needs nothing from glibc.
case $machine in
x86_64) cpu=baseline+evex512 runtime=$(${CXX:-c++} -print-libgcc-file-name) ;;
*) cpu=baseline runtime= ;;
esac

rm -rf "$work"
mkdir -p "$work" dist
cat >"$work/c++" <<END
#!/bin/sh
exec python -m ziglang c++ -target $machine-linux-gnu.$glibc -mcpu=$cpu "\$@"
END
chmod +x "$work/c++"

# Zig's linker does not take the option by which CMake asks for a link's dependencies.
CXX=$work/c++ python -m build --no-isolation --outdir "$work" \
  -C cmake.define.CMAKE_LINK_DEPENDS_USE_LINKER=OFF \
  -C cmake.define.CMAKE_CXX_STANDARD_LIBRARIES="$runtime"
auditwheel repair --only-plat --plat "manylinux_${glibc%.*}_${glibc#*.}_$machine" \
  --wheel-dir dist "$work"/*.whl
mv "$work"/*.tar.gz dist/
