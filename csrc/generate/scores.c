/* Logits processors, top-k selection and sampling, on the host. */
#include "generate/scores.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Up to this top-k, keeping a sorted shortlist is quicker than sorting the vocabulary. */
enum { LONGEST_SHORTLIST = 256 };

/* A term this far below the largest adds under 1e-13 to a sum of exponentials. */
static const float NEGLIGIBLE = -30;

void bs_scores_log_softmax(bs_scores scores) {
    float largest = -INFINITY;
    for (int64_t i = 0; i < scores.count; i++)
        largest = scores.values[i] > largest ? scores.values[i] : largest;
    double sum = 0;
    for (int64_t i = 0; i < scores.count; i++)
        if (scores.values[i] - largest > NEGLIGIBLE) sum += expf(scores.values[i] - largest);
    const float log_sum = (float)log(sum);
    for (int64_t i = 0; i < scores.count; i++)
        scores.values[i] = scores.values[i] - largest - log_sum;
}

static void penalise_repeats(bs_scores scores, uint8_t *seen, const int64_t *tokens, int length,
                             float penalty) {
    for (int i = 0; i < length; i++) {
        float *score = &scores.values[tokens[i]];
        if (!seen[tokens[i]]) *score = *score < 0 ? *score * penalty : *score / penalty;
        seen[tokens[i]] = 1;
    }
    for (int i = 0; i < length; i++) seen[tokens[i]] = 0;
}

static void ban_ngrams(bs_scores scores, const int64_t *tokens, int length, int size) {
    for (int start = 0; start <= length - size; start++)
        if (memcmp(tokens + start, tokens + length - (size - 1),
                   (size_t)(size - 1) * sizeof *tokens) == 0)
            scores.values[tokens[start + size - 1]] = -INFINITY;
}

static void ban_bad_words(bs_scores scores, const int64_t *tokens, int length,
                          const bs_generation *options) {
    const int64_t *words = options->bad_words;
    for (int first = 0, end = 0; end < options->bad_words_length; end++) {
        if (words[end] >= 0) continue;
        const int before = end - 1 - first; /* the ids before the word's last */
        if (before <= length &&
            memcmp(words + first, tokens + length - before, (size_t)before * sizeof *tokens) == 0)
            scores.values[words[end - 1]] = -INFINITY;
        first = end + 1;
    }
}

static void force(bs_scores scores, int token) {
    for (int64_t i = 0; i < scores.count; i++) scores.values[i] = i == token ? 0 : -INFINITY;
}

void bs_scores_apply_rules(bs_scores scores, uint8_t *seen, const int64_t *tokens, int padding,
                           int length, const bs_generation *options) {
    if (options->repetition_penalty != 1)
        penalise_repeats(scores, seen, tokens + padding, length - padding,
                         (float)options->repetition_penalty);
    if (options->banned_ngram > 0) ban_ngrams(scores, tokens, length, options->banned_ngram);
    ban_bad_words(scores, tokens, length, options);
    for (int i = 0; length < options->min_length && i < options->end_id_count; i++)
        if (options->end_ids[i] >= 0 && options->end_ids[i] < scores.count)
            scores.values[options->end_ids[i]] = -INFINITY;
    if (options->forced_first >= 0 && length == 1) force(scores, options->forced_first);
    if (options->forced_last >= 0 && length == options->max_length - 1)
        force(scores, options->forced_last);
}

void bs_shortlist_add(bs_shortlist *list, bs_scores scores, float base, int parent) {
    float bar = list->count == list->capacity ? list->items[list->count - 1].score : -INFINITY;
    for (int64_t token = 0; token < scores.count; token++) {
        const float score = scores.values[token] + base;
        if (!(score > bar)) continue;
        int place = list->count < list->capacity ? list->count++ : list->count - 1;
        for (; place > 0 && list->items[place - 1].score < score; place--)
            list->items[place] = list->items[place - 1];
        list->items[place] = (bs_candidate){score, parent, token};
        if (list->count == list->capacity) bar = list->items[list->count - 1].score;
    }
}

static int best_first(const void *a, const void *b) {
    const bs_candidate *left = a, *right = b;
    if (left->score != right->score) return left->score < right->score ? 1 : -1;
    return (left->token > right->token) - (left->token < right->token);
}

/* Writes the top k candidates to `space`, best first, with any that tie with the last. Returns
 * their count. */
static int64_t gather_top(bs_candidate *space, bs_scores scores, int top_k) {
    float bar = -INFINITY;
    if (top_k > 0 && top_k <= LONGEST_SHORTLIST && top_k < scores.count) {
        bs_shortlist best = {.items = space, .capacity = top_k};
        bs_shortlist_add(&best, scores, 0, 0);
        if (best.count == top_k) bar = space[top_k - 1].score;
    }
    int64_t count = 0;
    for (int64_t token = 0; token < scores.count; token++)
        if (scores.values[token] >= bar && scores.values[token] > -INFINITY)
            space[count++] = (bs_candidate){.score = scores.values[token], .token = token};
    qsort(space, (size_t)count, sizeof *space, best_first);
    while (top_k > 0 && count > top_k && space[count - 1].score < space[top_k - 1].score) count--;
    return count;
}

int64_t bs_scores_sample(bs_scores scores, bs_candidate *space, double uniform,
                         const bs_generation *options) {
    int64_t count = gather_top(space, scores, options->top_k);
    if (count == 0) return -1;
    const double largest = space[0].score;
    double total = 0;
    for (int64_t i = 0; i < count; i++) {
        space[i].score = (float)exp((space[i].score - largest) / options->temperature);
        total += space[i].score;
    }
    double spare = (1 - options->top_p) * total; /* top-p drops up to this much mass */
    for (; count > 1 && space[count - 1].score <= spare; count--) {
        spare -= space[count - 1].score;
        total -= space[count - 1].score;
    }
    double left = uniform * total;
    for (int64_t i = 0; i < count - 1; i++) {
        left -= space[i].score;
        if (left < 0) return space[i].token;
    }
    return space[count - 1].token;
}

bool bs_is_end(int64_t token, const bs_generation *options) {
    for (int i = 0; i < options->end_id_count; i++)
        if (options->end_ids[i] == token) return true;
    return false;
}
