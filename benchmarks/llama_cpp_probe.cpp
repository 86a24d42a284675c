// What llama.cpp makes of a file. Standard input is the argument, and standard output the answer.
//   probe FILE tokens    text in, its token numbers out
//   probe FILE logits    up to 512 token numbers in, the float32 logits after each out
#include <cstdio>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "llama.h"

int main(int, char **argv) {
    llama_model_params options = llama_model_default_params();
    options.vocab_only = std::string(argv[2]) == "tokens";
    llama_model *model = llama_model_load_from_file(argv[1], options);
    if (!model) return 1;
    const llama_vocab *vocabulary = llama_model_get_vocab(model);
    if (options.vocab_only) {
        std::string text(std::istreambuf_iterator<char>(std::cin), {});
        std::vector<llama_token> ids(4 * text.size() + 8);
        ids.resize(llama_tokenize(vocabulary, text.data(), text.size(), ids.data(), ids.size(), true, true));
        for (llama_token id : ids) std::cout << id << ' ';
        return 0;
    }
    llama_context_params settings = llama_context_default_params();
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.n_threads = settings.n_threads_batch = 2;
    llama_context *context = llama_init_from_model(model, settings);
    std::vector<llama_token> ids(std::istream_iterator<llama_token>(std::cin), {});
    std::vector<int8_t> wanted(ids.size(), 1);
    llama_batch batch = llama_batch_get_one(ids.data(), ids.size());
    batch.logits = wanted.data();
    if (llama_decode(context, batch)) return 1;
    fwrite(llama_get_logits(context), 4, ids.size() * llama_vocab_n_tokens(vocabulary), stdout);
}
