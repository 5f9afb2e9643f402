/* Submits /bin/true through Globus's own client library, and waits for the callbacks.
 *
 *   driver CONTACT JOBS AT_ONCE
 *
 * AT_ONCE requests are under way at any time. It prints the seconds until the last job is done.
 * With AT_ONCE = 0 each job waits for the one before it, and each has a line of its own.
 */
#include <globus_gram_client.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static globus_mutex_t mutex;
static globus_cond_t changed;
static int replies, done;

static void check(int error) {
  if (error) {
    fprintf(stderr, "driver: %s\n", globus_gram_client_error_string(error));
    exit(1);
  }
}

static void count(int *counter) {
  globus_mutex_lock(&mutex);
  ++*counter;
  globus_cond_signal(&changed);
  globus_mutex_unlock(&mutex);
}

static void on_reply(void *unused, globus_gram_protocol_error_t error, const char *job,
                      globus_gram_protocol_job_state_t state, globus_gram_protocol_error_t failure) {
  check(error);
  count(&replies);
}

static void on_end(void *unused, char *job, int state, int error) {
  check(error);
  if (state == GLOBUS_GRAM_PROTOCOL_JOB_STATE_DONE) count(&done);
}

static void await(int *counter, int least) {
  globus_mutex_lock(&mutex);
  while (*counter < least) globus_cond_wait(&changed, &mutex);
  globus_mutex_unlock(&mutex);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
  if (argc != 4) return 2;
  int jobs = atoi(argv[2]), at_once = atoi(argv[3]);
  int ends = GLOBUS_GRAM_PROTOCOL_JOB_STATE_DONE | GLOBUS_GRAM_PROTOCOL_JOB_STATE_FAILED;
  char *callback;
  check(globus_module_activate(GLOBUS_GRAM_CLIENT_MODULE));
  globus_mutex_init(&mutex, NULL);
  globus_cond_init(&changed, NULL);
  check(globus_gram_client_callback_allow(on_end, NULL, &callback));
  srand(getpid());
  double start = now();
  for (int sent = 1; sent <= jobs; sent++) {
    check(globus_gram_client_register_job_request(argv[1], "&(executable=/bin/true)", ends, callback,
                                                  GLOBUS_GRAM_CLIENT_NO_ATTR, on_reply, NULL));
    await(&replies, at_once ? sent - at_once + 1 : sent);
    if (!at_once || sent == jobs) {
      await(&done, sent);
      printf("%f\n", now() - start);
      if (sent < jobs) usleep(rand() % 1000000); /* Avoid a fixed phase with the stock site's poll. */
      start = now();
    }
  }
  /* A site would keep calling if its last callback had no reply. */
  globus_gram_client_callback_disallow(callback);
  return 0;
}
