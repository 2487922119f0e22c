/* Hides a message's words from the switch that adds them, after Chrapek et al., HEAR, SC 2023.
 *
 * Stream i is AES in counter mode under the group's key. Host i adds stream i to its words, and
 * subtracts stream i + 1 unless it is the last. So the total is the sum plus stream 0.
 *
 * A counter names the epoch, the message and the place in it. Within an epoch a message is composed
 * once, so no counter serves two values, whatever leases the controller hands out. */
#pragma once

#include <openssl/evp.h>

#include "codec.h"
#include "journal.h"
#include "vector.h"

struct cipher {
    EVP_CIPHER_CTX *aes;
    uint32_t epoch;
    uint16_t host;
    bool last;
};

/* The first words of one item. The others stay in the clear. */
struct secret {
    uint64_t message;
    uint32_t item, words;
    bool wide; /* the switch adds WIDE_FIELD_WORDS as one number, with carries between them */
};

/* For the journal's route. False if libcrypto fails. Free it either way. */
bool cipher_init(struct cipher *c, const struct journal *j);
void cipher_free(struct cipher *c);

/* From a block of this host's words to big-endian ones for the switch. */
void cipher_hide(const struct cipher *c, struct secret s, const word *from, word *to);
/* From the switch's big-endian total to the sum of the hosts' words. */
void cipher_reveal(const struct cipher *c, struct secret s, const word *from, word *to);
