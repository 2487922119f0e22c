/* Stands in for libcrypto, which is not at hand for another processor. AES is the same everywhere,
 * so any function of the counters will do to check the arithmetic around it. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

typedef struct { int unused; } EVP_CIPHER_CTX;

#define EVP_CIPHER_CTX_new() calloc(1, sizeof(EVP_CIPHER_CTX))
#define EVP_CIPHER_CTX_free free
#define EVP_EncryptInit_ex(...) 1

static inline int EVP_EncryptUpdate(EVP_CIPHER_CTX *aes, uint8_t *to, int *written,
                                    const uint8_t *from, int size) {
    (void)aes;
    for (int at = 0; at < size; at += 16) {
        uint64_t state = 1;
        for (int i = 0; i < 16; i++) state = (state ^ from[at + i]) * 0x100000001b3u;
        for (int i = 0; i < 16; i++) to[at + i] = (uint8_t)((state *= 0xd1342543de82ef95u) >> 56);
    }
    return *written = size, 1;
}
