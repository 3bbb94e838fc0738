/* The assembler reads the files, from the root of the repository or of an sdist. The compiler's
 * dependency lists leave them out, so a build system has to name them itself. */
#include "backends/cuda/sources.h"

#include "base/sizes.h"

#define SOURCES(X)                                                                                 \
    X(module, "backends/cuda/kernels/module.cu")                                                   \
    X(random, "base/random.h")                                                                     \
    X(arguments, "backends/cuda/kernels/arguments.h")                                              \
    X(common, "backends/cuda/kernels/common.cuh")                                                  \
    X(instructions, "backends/cuda/kernels/instructions.cuh")                                      \
    X(groups, "backends/cuda/kernels/groups.cuh")                                                  \
    X(tiles, "backends/cuda/kernels/tiles.cuh")                                                    \
    X(scores, "backends/cuda/kernels/scores.cuh")                                                  \
    X(attention, "backends/cuda/kernels/attention.cu")                                             \
    X(attention_backward, "backends/cuda/kernels/attention_backward.cu")                           \
    X(fragments, "backends/cuda/kernels/fragments.cuh")                                            \
    X(sweep, "backends/cuda/kernels/sweep.cuh")                                                    \
    X(distances, "backends/cuda/kernels/distances.cuh")                                            \
    X(tensor_attention, "backends/cuda/kernels/tensor_attention.cu")                               \
    X(tensor_attention_backward, "backends/cuda/kernels/tensor_attention_backward.cu")             \
    X(cross_entropy, "backends/cuda/kernels/cross_entropy.cu")                                     \
    X(elementwise, "backends/cuda/kernels/elementwise.cu")                                         \
    X(cache, "backends/cuda/kernels/cache.cu")                                                     \
    X(embed, "backends/cuda/kernels/embed.cu")                                                     \
    X(norm, "backends/cuda/kernels/norm.cu")                                                       \
    X(rotary, "backends/cuda/kernels/rotary.cu")                                                   \
    X(search_arguments, "backends/cuda/kernels/search_arguments.h")                                \
    X(ranking, "backends/cuda/kernels/ranking.cuh")                                                \
    X(search_choices, "backends/cuda/kernels/search_choices.cu")                                   \
    X(search_scores, "backends/cuda/kernels/search_scores.cu")                                     \
    X(sums, "backends/cuda/kernels/sums.cu")                                                       \
    X(updates, "backends/cuda/kernels/updates.cu")

#define EMBED(name, path)                                                                          \
    __asm__(".pushsection .rodata\n"                                                               \
            ".globl bs_cuda_text_" #name "\n"                                                      \
            ".hidden bs_cuda_text_" #name "\n"                                                     \
            "bs_cuda_text_" #name ":\n"                                                            \
            ".incbin \"csrc/" path "\"\n"                                                          \
            ".byte 0\n"                                                                            \
            ".popsection");                                                                        \
    extern const char bs_cuda_text_##name[] __attribute__((visibility("hidden")));
SOURCES(EMBED)

#define NAME(name, path) path,
#define TEXT(name, path) bs_cuda_text_##name,
const char *const bs_cuda_source_names[] = {SOURCES(NAME)};
const char *const bs_cuda_source_texts[] = {SOURCES(TEXT)};

_Static_assert(BS_COUNT_OF(((const char *[]){SOURCES(NAME)})) == BS_CUDA_SOURCE_COUNT,
               "sources.h counts the sources");
