/* liboqs-python binds this function at import, and liboqs 0.13 does not have it yet. */
#include <oqs/oqs.h>

OQS_API bool OQS_SIG_supports_ctx_str(const char *name) {
    OQS_SIG *scheme = OQS_SIG_new(name);
    bool supported = scheme != NULL && scheme->sig_with_ctx_support;
    OQS_SIG_free(scheme);
    return supported;
}
