module {
  aie.device(npu2_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_1 = aie.tile(0, 1)
    %tile_0_2 = aie.tile(0, 2)
    func.func private @command_512_256(memref<512xi8>, memref<64xi32>) attributes {link_with = "command_2b17c9cea603.o"}
    func.func private @matmul_begin(memref<64xi32>, memref<1024xi8>, memref<896xi8>, i32) attributes {link_with = "matmul_ends_6d1617b1e692.o"}
    func.func private @weight_only_gemv_int4_g128_f16_zeros(memref<512xi8>, memref<8576xi8>, memref<1024xi8>, memref<896xi8>) attributes {link_with = "weight_only_gemv_487f8d2db2d2.o"}
    func.func private @matmul_gather(memref<512xi8>, memref<4096xi8>, memref<896xi8>) attributes {link_with = "matmul_ends_6d1617b1e692.o"}
    func.func private @weight_only_gemv_int4_g128_f16_zeros_band(memref<4096xi8>, memref<8576xi8>, memref<1024xi8>, memref<896xi8>) attributes {link_with = "weight_only_gemv_73b2a51f2ac7.o"}
    func.func private @matmul_finish(memref<1024xi8>, memref<896xi8>, memref<64xi8>) attributes {link_with = "matmul_ends_6d1617b1e692.o"}
    aie.objectfifo @x_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<512xi8>>
    aie.objectfifo @y_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @w_0(%tile_0_0, {%tile_0_1}, [12 : i32, 12 : i32]) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<17152xi8>>
    aie.objectfifo @w_0_cores(%tile_0_1, {%tile_0_2}, [12 : i32, 2 : i32]) : !aie.objectfifo<memref<8576xi8>>
    aie.objectfifo.link [@w_0] -> [@w_0_cores]([] [])
    %buffer_command_0_2 = aie.buffer(%tile_0_2) {sym_name = "command_0_2"} : memref<64xi32>
    %buffer_state_0_2 = aie.buffer(%tile_0_2) {sym_name = "state_0_2"} : memref<896xi8>
    %buffer_sums_0_2 = aie.buffer(%tile_0_2) {sym_name = "sums_0_2"} : memref<1024xi8>
    %buffer_gathered_0_2 = aie.buffer(%tile_0_2) {sym_name = "gathered_0_2"} : memref<4096xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c40 = arith.constant 40 : index
      %c0_i32 = arith.constant 0 : i32
      %c16 = arith.constant 16 : index
      %c20 = arith.constant 20 : index
      %c24 = arith.constant 24 : index
      %c21 = arith.constant 21 : index
      %c32 = arith.constant 32 : index
      %c22 = arith.constant 22 : index
      %c48 = arith.constant 48 : index
      %c56 = arith.constant 56 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<512xi8>
        func.call @command_512_256(%1, %buffer_command_0_2) : (memref<512xi8>, memref<64xi32>) -> ()
        aie.objectfifo.release @x_0(Consume, 1)
        %2 = memref.load %buffer_command_0_2[%c40] : memref<64xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          func.call @matmul_begin(%buffer_command_0_2, %buffer_sums_0_2, %buffer_state_0_2, %c0_i32) : (memref<64xi32>, memref<1024xi8>, memref<896xi8>, i32) -> ()
          %5 = memref.load %buffer_command_0_2[%c16] : memref<64xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            %8 = aie.objectfifo.acquire @w_0_cores(Consume, 1) : memref<8576xi8>
            %9 = memref.load %buffer_command_0_2[%c20] : memref<64xi32>
            %10 = arith.index_cast %9 : i32 to index
            scf.for %11 = %c0 to %10 step %c1 {
              %12 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<512xi8>
              %13 = memref.load %buffer_command_0_2[%c24] : memref<64xi32>
              %14 = arith.index_cast %13 : i32 to index
              scf.for %15 = %c0 to %14 step %c1 {
                func.call @weight_only_gemv_int4_g128_f16_zeros(%12, %8, %buffer_sums_0_2, %buffer_state_0_2) : (memref<512xi8>, memref<8576xi8>, memref<1024xi8>, memref<896xi8>) -> ()
              }
              %16 = memref.load %buffer_command_0_2[%c21] : memref<64xi32>
              %17 = arith.index_cast %16 : i32 to index
              scf.for %18 = %c0 to %17 step %c1 {
                func.call @matmul_gather(%12, %buffer_gathered_0_2, %buffer_state_0_2) : (memref<512xi8>, memref<4096xi8>, memref<896xi8>) -> ()
              }
              aie.objectfifo.release @x_0(Consume, 1)
            }
            %19 = memref.load %buffer_command_0_2[%c32] : memref<64xi32>
            %20 = arith.index_cast %19 : i32 to index
            scf.for %21 = %c0 to %20 step %c1 {
              func.call @weight_only_gemv_int4_g128_f16_zeros_band(%buffer_gathered_0_2, %8, %buffer_sums_0_2, %buffer_state_0_2) : (memref<4096xi8>, memref<8576xi8>, memref<1024xi8>, memref<896xi8>) -> ()
            }
            aie.objectfifo.release @w_0_cores(Consume, 1)
          }
          %22 = memref.load %buffer_command_0_2[%c22] : memref<64xi32>
          %23 = arith.index_cast %22 : i32 to index
          scf.for %24 = %c0 to %23 step %c1 {
            %25 = aie.objectfifo.acquire @y_0(Produce, 1) : memref<64xi8>
            func.call @matmul_finish(%buffer_sums_0_2, %buffer_state_0_2, %25) : (memref<1024xi8>, memref<896xi8>, memref<64xi8>) -> ()
            aie.objectfifo.release @y_0(Produce, 1)
          }
        }
        %26 = memref.load %buffer_command_0_2[%c48] : memref<64xi32>
        %27 = arith.index_cast %26 : i32 to index
        scf.for %28 = %c0 to %27 step %c1 {
          %29 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<512xi8>
          aie.objectfifo.release @x_0(Consume, 1)
        }
        %30 = memref.load %buffer_command_0_2[%c56] : memref<64xi32>
        %31 = arith.index_cast %30 : i32 to index
        scf.for %32 = %c0 to %31 step %c1 {
          %33 = aie.objectfifo.acquire @w_0_cores(Consume, 1) : memref<8576xi8>
          aie.objectfifo.release @w_0_cores(Consume, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 3072 : i32}
    aie.runtime_sequence(%arg0: memref<1536xi8>, %arg1: memref<128xi8>, %arg2: memref<8576xi8>) {
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 512][1, 1, 1, 512][0, 0, 0, 1]) {id = 0 : i64, metadata = @x_0} : memref<1536xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 8576][0, 0, 0, 1]) {id = 4 : i64, metadata = @w_0} : memref<8576xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 8576][0, 0, 0, 1]) {id = 5 : i64, metadata = @w_0} : memref<8576xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 64][0, 0, 0, 1]) {id = 8 : i64, metadata = @y_0, issue_token = true} : memref<128xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 512][0, 0, 0, 1]) {id = 1 : i64, metadata = @x_0} : memref<1536xi8>
      aiex.npu.dma_wait {symbol = @y_0}
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 1024][1, 1, 1, 512][0, 0, 0, 1]) {id = 2 : i64, metadata = @x_0} : memref<1536xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 8576][0, 0, 0, 1]) {id = 6 : i64, metadata = @w_0} : memref<8576xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 8576][0, 0, 0, 1]) {id = 7 : i64, metadata = @w_0} : memref<8576xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 64][1, 1, 1, 64][0, 0, 0, 1]) {id = 9 : i64, metadata = @y_0, issue_token = true} : memref<128xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 512][0, 0, 0, 1]) {id = 3 : i64, metadata = @x_0} : memref<1536xi8>
      aiex.npu.dma_wait {symbol = @y_0}
    }
  }
}
