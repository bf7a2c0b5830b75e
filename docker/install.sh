#!/bin/sh
# Installs the project with the CPU builds of its frameworks. Usage: install.sh PIP EXTRAS TORCH_INDEX
set -eu
pip=$1 index=$3
extras=$(echo "$2" | tr 'A-Z ' 'a-z,' | tr -s , | sed 's/^,//; s/,$//')

for extra in $(echo "$extras" | tr , ' '); do
    if ! sed -n '/^\[options.extras_require\]/,$p' setup.cfg | grep -q "^$extra =$"; then
        echo "FRAMEWORKS names '$extra', which is not an extra in setup.cfg." >&2 # pip would only warn
        exit 1
    fi
done
case ",$extras," in
*,pytorch,* | *,huggingface,* | *,timm,* | *,all,*)
    "$pip" install --no-deps --index-url "$index" "$(grep -o 'torch==[0-9.]*' setup.cfg)"
    ;;
esac
case ",$extras," in
*,timm,*) "$pip" install --no-deps --index-url "$index" "$(grep -o 'torchvision==[0-9.]*' setup.cfg)" ;;
esac
"$pip" install ".[serve${extras:+,$extras}]"

# tf-keras asks for `tensorflow`, whose x86-64 build holds GPU kernels. `tensorflow-cpu` is the same without them.
version=$("$pip" freeze | sed -n 's/^tensorflow==//p')
if [ -n "$version" ] && [ "$(uname -m)" = x86_64 ]; then
    "$pip" uninstall -y tensorflow
    "$pip" install --no-deps "tensorflow-cpu==$version"
fi
if "$pip" freeze | grep -E '^nvidia-(cublas|cudnn|nccl)'; then
    echo "A GPU build of a framework was installed." >&2
    exit 1
fi
