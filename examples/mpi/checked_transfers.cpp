// Moves data between MPI ranks, point to point and collectively, and checks every word.

#include <mpi.h>

#include <cstdio>
#include <vector>

namespace {

using Words = std::vector<int>;

constexpr int kMostWords = 1 << 20;  // 4 MiB

int rank = 0;
int ranks = 0;

/// What `from` has to say to `to`. No two ranks or places have the same words.
Words message(int from, int to, int count) {
  Words words;
  for (int i = 0; i < count; ++i) words.push_back(i * 31 + from * 1009 + to * 7 + count);
  return words;
}

void check(const char* operation, const Words& got, const Words& expected) {
  if (got == expected) return;
  std::fprintf(stderr, "rank %d: %s of %zu words is wrong\n", rank, operation, got.size());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

void exchange_with_everyone(int count) {
  for (int distance = 1; distance < ranks; ++distance) {
    const int to = (rank + distance) % ranks;
    const int from = (rank + ranks - distance) % ranks;
    Words received = message(rank, rank, count);
    MPI_Sendrecv(message(rank, to, count).data(), count, MPI_INT, to, 0, received.data(), count,
                 MPI_INT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    check("sendrecv", received, message(from, rank, count));
  }
}

void run_collectives(int count) {
  Words broadcast = message(rank, 0, count);
  MPI_Bcast(broadcast.data(), count, MPI_INT, ranks - 1, MPI_COMM_WORLD);
  check("bcast", broadcast, message(ranks - 1, 0, count));

  Words sums = message(rank, 0, count);
  Words expected_sums(sums.size());
  Words scattered;
  Words expected_gathered;
  for (int other = 0; other < ranks; ++other) {
    for (std::size_t i = 0; const int word : message(other, 0, count)) expected_sums[i++] += word;
    for (const int word : message(rank, other, count)) scattered.push_back(word);
    for (const int word : message(other, rank, count)) expected_gathered.push_back(word);
  }
  MPI_Allreduce(MPI_IN_PLACE, sums.data(), count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  check("allreduce", sums, expected_sums);

  Words gathered(scattered.size());
  MPI_Alltoall(scattered.data(), count, MPI_INT, gathered.data(), count, MPI_INT, MPI_COMM_WORLD);
  check("alltoall", gathered, expected_gathered);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (int count = 1; count <= kMostWords; count *= 4) {
    exchange_with_everyone(count);
    run_collectives(count);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) std::printf("%d ranks, 4 B to 4 MiB: every word is right\n", ranks);
  return MPI_Finalize();
}
