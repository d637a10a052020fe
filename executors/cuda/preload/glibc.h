/* Asks for the first versions of functions that glibc has since moved into libc itself.
 *
 * Every program of a job loads the library, and some bring an older glibc than it was built with.
 */
#pragma once

#if !defined __SANITIZE_ADDRESS__ && !defined __SANITIZE_THREAD__
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5");
FIRST_VERSION(dlopen)
FIRST_VERSION(dlvsym)
FIRST_VERSION(pthread_create)
FIRST_VERSION(pthread_detach)
FIRST_VERSION(pthread_rwlock_rdlock)
FIRST_VERSION(pthread_rwlock_timedwrlock)
FIRST_VERSION(pthread_rwlock_unlock)
FIRST_VERSION(pthread_sigmask)
__asm__(".symver pthread_setname_np,pthread_setname_np@GLIBC_2.12");
#endif
